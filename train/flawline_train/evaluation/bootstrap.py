"""Confidence intervals for box metrics, from a bootstrap that resamples parts instead of images."""

from collections.abc import Sequence

import numpy as np

from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Detections
from flawline_train.data.dataset import Sample
from flawline_train.evaluation.matching import match_detections

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_STEPS = np.linspace(0, 1, 101)
_BLOCK_COUNT, _DRAWS_PER_BLOCK = 8, 50


def get_part_ids(samples: Sequence[Sample]) -> np.ndarray:
    return np.unique([sample.part or str(sample.path) for sample in samples], return_inverse=True)[1]


def compute_score_intervals(
    samples: Sequence[Sample], detections: Sequence[Detections], manifest: Manifest
) -> dict[str, tuple[float, float]]:
    """Return 95% intervals for the box metrics of `score`, which accepts the same arguments."""
    part_ids, rng = get_part_ids(samples), np.random.default_rng(0)
    part_count, scorer = part_ids.max() + 1, WeightedScores(samples, detections, manifest)
    draws = (
        rng.multinomial(part_count, np.full(part_count, 1 / part_count), _DRAWS_PER_BLOCK) for _ in range(_BLOCK_COUNT)
    )
    blocks = [scorer(draw_counts[:, part_ids].astype(np.float32)) for draw_counts in draws]
    quantiles = {key: np.quantile([block[key] for block in blocks], [0.025, 0.975]) for key in blocks[0]}
    return {key: (float(low), float(high)) for key, (low, high) in quantiles.items()}


class WeightedScores:
    """COCO metrics with an integer weight per image. faster-coco-eval would repeat the matching for each draw."""

    def __init__(self, samples: Sequence[Sample], detections: Sequence[Detections], manifest: Manifest) -> None:
        true_positives = [
            [match_detections(*pair, min_iou=iou) >= 0 for iou in _IOU_THRESHOLDS]
            for pair in zip(samples, detections, strict=True)
        ]
        scores = np.concatenate([image_detections.scores for image_detections in detections])
        order = np.argsort(-scores, kind="stable")
        self._true_positives = np.concatenate(true_positives, axis=1)[:, order]
        detection_counts = [len(image_detections.scores) for image_detections in detections]
        self._image_indices = np.repeat(np.arange(len(samples)), detection_counts)[order]
        self._class_ids = np.concatenate([image_detections.class_ids for image_detections in detections])[order]
        self._above_threshold = scores[order] >= np.array(manifest.thresholds)[self._class_ids]
        self._label_counts = np.array(
            [np.bincount(sample.class_ids, minlength=len(manifest.classes)) for sample in samples]
        )

    def __call__(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """`weights` has shape (draws, images). Returns an array of shape (draws,) for each metric."""
        label_counts = weights @ self._label_counts
        class_counts = np.maximum((label_counts > 0).sum(1), 1)
        ap_by_class = [self._compute_average_precision(weights, *column) for column in enumerate(label_counts.T)]
        map_by_iou = np.sum(ap_by_class, 0) / class_counts
        detection_counts, true_positives = (
            weights[:, self._image_indices[mask]].sum(1)
            for mask in (self._above_threshold, self._above_threshold & self._true_positives[0])
        )
        return {
            "map50": map_by_iou[0],
            "map50_95": map_by_iou.mean(0),
            "f1": 2 * true_positives / np.maximum(detection_counts + label_counts.sum(1), 1),
            "precision": true_positives / np.maximum(detection_counts, 1),
            "recall": true_positives / np.maximum(label_counts.sum(1), 1),
        }

    def _compute_average_precision(self, weights: np.ndarray, class_id: int, label_counts: np.ndarray) -> np.ndarray:
        """Return shape (IoU thresholds, draws): the precision envelope, summed over COCO's recall steps."""
        mask = self._class_ids == class_id
        detection_weights = weights[:, self._image_indices[mask]]
        cumulative_detections, average_precisions = detection_weights.cumsum(1), []
        for true_positives in self._true_positives[:, mask]:
            cumulative_true_positives = detection_weights[:, true_positives].cumsum(1, dtype=float)
            precision = cumulative_true_positives / np.maximum(cumulative_detections[:, true_positives], 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            recall = cumulative_true_positives / np.maximum(label_counts, 1)[:, None]
            recall_indices = np.searchsorted(_RECALL_STEPS, recall, "right")
            average_precisions.append((envelope * np.diff(recall_indices, prepend=0)).sum(1) / len(_RECALL_STEPS))
        return np.array(average_precisions)
