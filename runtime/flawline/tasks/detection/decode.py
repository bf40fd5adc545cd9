"""Decoding raw head outputs to boxes: the reference implementation for evaluation and every backend.

The head outputs `box_logits` (anchors, 4 * bins) and `class_logits` (anchors, classes). Anchors are ordered by level,
from the finest stride, then row-major. A box is four distances from its anchor's centre (left, top, right, bottom), in
strides; each distance is the expected value of a softmax over its bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flawline.imaging.geometry import Size, compute_box_ious
from flawline.manifest import Manifest

MAX_CANDIDATES = 4096

_NMS_BLOCK_SIZE = 32  # the number of boxes whose IoUs are computed in one vectorized call


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray  # (N, 4) float32 xyxy
    scores: np.ndarray  # (N,) float32, descending
    class_ids: np.ndarray  # (N,) int32
    overflow: bool = False  # there are more detections than are listed


EMPTY_DETECTIONS = Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))


class BoxLogitRows(Protocol):
    """Box logits that are indexed by anchor, and may be computed on demand."""

    def __getitem__(self, anchor_indices: np.ndarray, /) -> np.ndarray: ...


def apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def build_anchor_grid(size: Size, strides: Sequence[int]) -> np.ndarray:
    """Return (anchors, 3) float32: each anchor's centre x, centre y and stride, in input pixels."""
    levels = []
    for stride in strides:
        rows, columns = np.mgrid[: size[1] // stride, : size[0] // stride].reshape(2, -1)
        levels.append(np.stack([columns + 0.5, rows + 0.5, np.ones_like(rows)], axis=1) * stride)
    return np.concatenate(levels).astype(np.float32)


def decode_boxes(box_logits: np.ndarray, anchors: np.ndarray, bin_count: int) -> np.ndarray:
    """Convert (N, 4 * bin_count) `box_logits` at (N, 3) `anchors` to (N, 4) xyxy boxes, in input pixels."""
    logits = box_logits.astype(np.float32).reshape(-1, 4, bin_count)
    if bin_count == 1:
        distances = logits[..., 0]
    else:
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        distances = weights @ np.arange(bin_count, dtype=np.float32) / weights.sum(-1)
    distances = distances * anchors[:, 2:]
    return np.concatenate([anchors[:, :2] - distances[:, :2], anchors[:, :2] + distances[:, 2:]], axis=1)


def apply_batched_nms(boxes: np.ndarray, class_ids: np.ndarray, iou_threshold: float, max_detections: int) -> list[int]:
    """Return up to `max_detections` indices kept by greedy per-class NMS. `boxes` is sorted by descending score."""
    if iou_threshold >= 1:
        return list(range(min(len(boxes), max_detections)))
    keep_indices: list[int] = []
    remaining_indices = np.arange(len(boxes))
    while len(remaining_indices) and len(keep_indices) < max_detections:
        block_indices = remaining_indices[:_NMS_BLOCK_SIZE]
        no_overlap = compute_box_ious(boxes[block_indices], boxes[remaining_indices]) <= iou_threshold
        no_overlap |= class_ids[block_indices, None] != class_ids[remaining_indices]
        keep_mask = np.ones(len(remaining_indices), bool)
        for row, index in enumerate(block_indices.tolist()):
            if keep_mask[row]:
                keep_indices.append(index)
                keep_mask &= no_overlap[row]
        remaining_indices = remaining_indices[len(block_indices) :][keep_mask[len(block_indices) :]]
    return keep_indices[:max_detections]


class Decoder:
    """Decodes detections in input pixels. An anchor gets its top-scoring class of those that reach their threshold."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.anchors = build_anchor_grid(manifest.input_size, manifest.strides)
        thresholds = np.array(manifest.thresholds)
        self.logit_thresholds = np.log(thresholds / (1 - thresholds)).astype(np.float32)
        self.min_logit_threshold = self.logit_thresholds.min()

    def __call__(self, box_logits: np.ndarray | BoxLogitRows, class_logits: np.ndarray) -> Detections:
        """Only the candidates' rows of `box_logits` are read."""
        manifest = self._manifest
        flat_indices = np.flatnonzero(class_logits >= self.min_logit_threshold)
        if not len(flat_indices):
            return EMPTY_DETECTIONS
        anchor_indices = flat_indices // len(manifest.classes)
        anchor_indices = anchor_indices[np.append(True, anchor_indices[1:] != anchor_indices[:-1])]
        logits = class_logits[anchor_indices].astype(np.float32)
        logits[logits < self.logit_thresholds] = -np.inf
        class_ids, max_logits = logits.argmax(1), logits.max(1)
        candidate_count = int(np.isfinite(max_logits).sum())
        order = np.argsort(-max_logits, kind="stable")[: min(candidate_count, MAX_CANDIDATES)]
        boxes = decode_boxes(box_logits[anchor_indices[order]], self.anchors[anchor_indices[order]], manifest.box_bins)
        keep_indices = apply_batched_nms(boxes, class_ids[order], manifest.iou_threshold, manifest.max_detections + 1)
        overflow = candidate_count > MAX_CANDIDATES or len(keep_indices) > manifest.max_detections
        keep_indices = keep_indices[: manifest.max_detections]
        rows = order[keep_indices]
        return Detections(
            boxes[keep_indices], apply_sigmoid(max_logits[rows]), class_ids[rows].astype(np.int32), overflow
        )
