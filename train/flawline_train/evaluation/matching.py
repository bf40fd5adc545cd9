"""Greedy matching of detections to labels."""

import numpy as np

from flawline.imaging.geometry import compute_box_ious
from flawline.tasks.detection.decode import Detections
from flawline_train.data.dataset import Sample

MATCH_IOU = 0.5


def apply_thresholds(detections: Detections, thresholds: np.ndarray) -> Detections:
    keep_mask = detections.scores >= thresholds[detections.class_ids]
    return Detections(
        detections.boxes[keep_mask], detections.scores[keep_mask], detections.class_ids[keep_mask], detections.overflow
    )


def match_detections(
    sample: Sample, detections: Detections, any_class: bool = False, min_iou: float = MATCH_IOU
) -> np.ndarray:
    """Return each detection's label index, or -1. Detections are matched in order of descending score."""
    ious = compute_box_ious(detections.boxes, sample.boxes)
    if not any_class:
        ious[detections.class_ids[:, None] != sample.class_ids] = 0
    label_indices = np.full(len(detections.boxes), -1)
    for index in np.flatnonzero((ious >= min_iou).any(1)):
        best_index = ious[index].argmax()
        if ious[index, best_index] >= min_iou:
            label_indices[index] = best_index
            ious[:, best_index] = 0
    return label_indices
