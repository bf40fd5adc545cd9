"""The detector's training loss."""

import torch
from torch import Tensor, nn

from flawline_train.losses.assign import Targets, assign_anchors
from flawline_train.losses.boxes import BOX_LOSSES

LOSS_TERMS = ("box", "class", "distance")
_TERM_WEIGHTS = (7.5, 1.0, 1.5)


def decode_boxes(box_logits: Tensor, anchors: Tensor, bin_steps: Tensor) -> Tensor:
    """The differentiable equivalent of `flawline.tasks.detection.decode.decode_boxes`."""
    if len(bin_steps) > 1:
        box_logits = box_logits.unflatten(-1, (4, len(bin_steps))).softmax(-1) @ bin_steps
    distances = box_logits * anchors[..., 2:]
    return torch.cat([anchors[..., :2] - distances[..., :2], anchors[..., :2] + distances[..., 2:]], -1)


def compute_distance_loss(box_logits: Tensor, distances: Tensor, bin_steps: Tensor) -> Tensor:
    """Distribution focal loss: each target distance is split between its two nearest bins. Relative L1 for one bin."""
    if len(bin_steps) == 1:
        return ((box_logits - distances).abs() / (distances.mean(-1, keepdim=True) + 1)).mean(-1)
    bin_weights = (1 - (distances.clamp(0, len(bin_steps) - 1)[..., None] - bin_steps).abs()).clamp(min=0)
    return -(bin_weights * box_logits.unflatten(-1, (4, len(bin_steps))).log_softmax(-1)).sum(-1).mean(-1)


class DetectionLoss:
    def __init__(self, box_loss: str, mean_box_size: float, bin_steps: Tensor) -> None:
        self._box_loss, self._mean_box_size = BOX_LOSSES[box_loss], mean_box_size
        self._bin_steps = bin_steps

    def __call__(self, box_logits: Tensor, class_logits: Tensor, anchors: Tensor, targets: Targets) -> Tensor:
        """Return one FP32 value for each of `LOSS_TERMS`, weighted so that their sum is the loss."""
        class_logits = class_logits.float()
        all_boxes = decode_boxes(box_logits.detach().float(), anchors, self._bin_steps)
        matches = assign_anchors(all_boxes, class_logits, anchors, targets)
        image_indices, class_ids, target_boxes = (field[matches.targets] for field in targets)

        target_scores = torch.zeros_like(class_logits).index_put_(
            (image_indices, matches.anchors, class_ids), matches.quality
        )
        class_term = nn.functional.binary_cross_entropy_with_logits(class_logits, target_scores, reduction="sum")

        logits, anchors = box_logits[image_indices, matches.anchors].float(), anchors[matches.anchors]
        box_term = self._box_loss(decode_boxes(logits, anchors, self._bin_steps), target_boxes, self._mean_box_size)
        centers, strides = anchors[:, :2], anchors[:, 2:]
        distances = torch.cat([centers - target_boxes[:, :2], target_boxes[:, 2:] - centers], 1) / strides
        distance_term = compute_distance_loss(logits, distances, self._bin_steps)

        terms = torch.stack([box_term @ matches.quality, class_term, distance_term @ matches.quality])
        return terms * terms.new_tensor(_TERM_WEIGHTS) / matches.quality.sum().clamp(min=1)
