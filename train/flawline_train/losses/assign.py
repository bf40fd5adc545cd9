"""Task-aligned assignment (from TOOD): each target box trains the anchors with the highest score and IoU."""

from typing import NamedTuple

import torch
from torch import Tensor

from flawline_train.losses.boxes import compute_iou

_ANCHORS_PER_BOX = 10
_SCORE_POWER, _IOU_POWER = 0.5, 6.0


class Targets(NamedTuple):
    """The ground-truth boxes of a batch."""

    images: Tensor  # (N,) image index within the batch
    class_ids: Tensor  # (N,)
    boxes: Tensor  # (N, 4) xyxy in input pixels


class Matches(NamedTuple):
    targets: Tensor  # (M,) index into Targets
    anchors: Tensor  # (M,)
    quality: Tensor  # (M,) target class score of the anchor


@torch.no_grad()
def assign_anchors(boxes: Tensor, class_logits: Tensor, anchors: Tensor, targets: Targets) -> Matches:
    """`boxes` is (batch, anchors, 4), and `anchors` is `flawline.tasks.detection.decode.build_anchor_grid`."""
    target_boxes = targets.boxes[:, None]
    # A box thinner than the finest stride can fall between anchors, and would then be trained as background.
    half_sizes = ((target_boxes[..., 2:] - target_boxes[..., :2]) / 2).clamp(min=anchors[0, 2] / 2)
    inside_mask = ((anchors[:, :2] - (target_boxes[..., 2:] + target_boxes[..., :2]) / 2).abs() <= half_sizes).all(-1)
    target_indices, anchor_indices = inside_mask.nonzero(as_tuple=True)
    image_indices = targets.images[target_indices]
    ious = compute_iou(boxes[image_indices, anchor_indices], targets.boxes[target_indices]).clamp(min=1e-3)
    scores = class_logits[image_indices, anchor_indices, targets.class_ids[target_indices]].sigmoid().clamp(min=1e-6)
    alignment = scores**_SCORE_POWER * ious**_IOU_POWER

    alignment_matrix = torch.zeros_like(inside_mask, dtype=alignment.dtype).index_put_(
        (target_indices, anchor_indices), alignment
    )
    min_alignment = alignment_matrix.topk(min(_ANCHORS_PER_BOX, len(anchors))).values[:, -1]
    selected = (alignment >= min_alignment[target_indices]).nonzero()[:, 0]

    # An anchor that several targets selected is assigned to the one with the highest IoU.
    selected = selected[ious[selected].argsort(descending=True, stable=True)]
    anchor_keys, order = (image_indices[selected] * len(anchors) + anchor_indices[selected]).sort(stable=True)
    selected = selected[order][anchor_keys.diff(prepend=anchor_keys[:1] - 1) != 0]

    target_indices, ious, alignment = target_indices[selected], ious[selected], alignment[selected]
    max_iou, max_alignment = (
        torch.zeros_like(min_alignment).scatter_reduce(0, target_indices, values, "amax")
        for values in (ious, alignment)
    )
    return Matches(
        target_indices, anchor_indices[selected], alignment / max_alignment[target_indices] * max_iou[target_indices]
    )
