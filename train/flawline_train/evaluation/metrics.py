"""Box metrics (mAP, precision, recall) and verdict metrics (escapes, overkill)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from scipy.special import logit

from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Detections
from flawline_train.data.dataset import Sample
from flawline_train.evaluation.matching import apply_thresholds, match_detections

MIN_EVAL_THRESHOLD = 0.001  # minimum score of the detections that are evaluated


@dataclass(frozen=True)
class BoxScores:
    boxes: int
    map50: float
    map50_95: float
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Scores(BoxScores):
    """The fields are JSON keys. A rate is None if there are no images to estimate it from."""

    per_class: dict[str, BoxScores]
    escape_rate: float | None
    overkill_rate: float | None
    escapes_at_10_overkill: float | None


def _build_coco(rows: Sequence[Sample | Detections], class_count: int) -> COCO:
    annotations: list[dict] = []
    for image_id, row in enumerate(rows, 1):
        scores = row.scores.tolist() if isinstance(row, Detections) else [1.0] * len(row.boxes)
        for (x1, y1, x2, y2), class_id, score in zip(row.boxes.tolist(), row.class_ids.tolist(), scores, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_id + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    "score": score,
                }
            )
    images, categories = ([{"id": index + 1} for index in range(count)] for count in (len(rows), class_count))
    return COCO({"images": images, "categories": categories, "annotations": annotations})


def compute_precision_table(
    samples: Sequence[Sample], detections: Sequence[Detections], class_count: int
) -> np.ndarray:
    """Return COCO precision with shape (10 IoU thresholds, 101 recall steps, classes); -1 for unlabeled classes."""
    evaluator = COCOeval_faster(
        _build_coco(samples, class_count), _build_coco(detections, class_count), "bbox", print_function=str
    )
    evaluator.params.maxDets = [max(1, *(len(image_detections.boxes) for image_detections in detections))]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0]


def _compute_box_scores(
    precision_table: np.ndarray, true_positive_count: int, detection_count: int, label_count: int
) -> BoxScores:
    map50, map50_95 = (
        float(values[values >= 0].mean()) if label_count else 0.0 for values in (precision_table[0], precision_table)
    )
    precision, recall = true_positive_count / max(detection_count, 1), true_positive_count / max(label_count, 1)
    f1 = 2 * true_positive_count / max(detection_count + label_count, 1)
    return BoxScores(label_count, map50, map50_95, precision, recall, f1)


def _compute_rate(mask: np.ndarray) -> float | None:
    return float(mask.mean()) if len(mask) else None


def get_defective_mask(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([len(sample.boxes) > 0 for sample in samples], bool)


def get_max_scores(detections: Detections, class_count: int) -> np.ndarray:
    """Return the maximum score of each class, or 0 for a class with no detections."""
    max_scores = np.zeros(class_count)
    np.maximum.at(max_scores, detections.class_ids, detections.scores)
    return max_scores


def compute_margins(critical_scores: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """Return, per image, the maximum threshold increase in logits that still rejects it. Negative if it passes."""
    return (logit(critical_scores) - logit(thresholds)).max(1)


def score_detections(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    manifest: Manifest,
    critical_scores: np.ndarray | None = None,
    rejected: np.ndarray | None = None,
) -> Scores:
    """Compute the metrics at the manifest's thresholds, from detections in frame pixels down to `MIN_EVAL_THRESHOLD`.

    `critical_scores` has shape (images, classes): the highest threshold at which a class rejects an image, and 1 for a
    fault. By default any detection rejects. `rejected` has shape (images,): whether each image is a reject or a fault.
    By default it is derived from `critical_scores`.
    """
    class_count, thresholds = len(manifest.classes), np.array(manifest.thresholds)
    precision_table = compute_precision_table(samples, detections, class_count)
    counts = np.zeros((3, class_count), int)
    for sample, image_detections in zip(samples, detections, strict=True):
        kept_detections = apply_thresholds(image_detections, thresholds)
        matched_ids = kept_detections.class_ids[match_detections(sample, kept_detections) >= 0]
        for row, class_ids in enumerate([matched_ids, kept_detections.class_ids, sample.class_ids]):
            counts[row] += np.bincount(class_ids, minlength=class_count)
    if critical_scores is None:
        critical_scores = np.array([get_max_scores(image_detections, class_count) for image_detections in detections])
    margins, defective = compute_margins(critical_scores, manifest.thresholds), get_defective_mask(samples)
    if rejected is None:
        rejected = margins >= 0
    good_margins = np.sort(margins[~defective])[::-1]
    # If over 10% of the good images are faults, no threshold achieves 10% overkill.
    cutoff = good_margins[len(good_margins) // 10] if len(good_margins) else np.inf
    return Scores(
        **vars(_compute_box_scores(precision_table, *counts.sum(1).tolist())),
        per_class={
            name: _compute_box_scores(precision_table[..., index], *counts[:, index].tolist())
            for index, name in enumerate(manifest.classes)
        },
        escape_rate=_compute_rate(~rejected[defective]),
        overkill_rate=_compute_rate(rejected[~defective]),
        escapes_at_10_overkill=_compute_rate(margins[defective] <= cutoff) if cutoff < np.inf else None,
    )
