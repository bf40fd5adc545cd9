"""The evaluation report, as one self-contained HTML page."""

import base64
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import jinja2
import numpy as np

from flawline.images import encode_image
from flawline.imaging.geometry import compute_box_ious
from flawline.tasks.detection.decode import Detections
from flawline_train.data.dataset import Sample
from flawline_train.data.validation.contact_sheet import LABEL_COLOR, draw_thumbnail
from flawline_train.evaluation.binomial_bounds import DEFAULT_CONFIDENCE, compute_part_rates
from flawline_train.evaluation.bootstrap import compute_score_intervals, get_part_ids
from flawline_train.evaluation.evaluator import Evaluator
from flawline_train.evaluation.matching import MATCH_IOU, apply_thresholds, match_detections
from flawline_train.evaluation.metrics import Scores, compute_margins, compute_precision_table

_MAX_THUMBNAILS, _THUMBNAIL_SIZE = 12, 320
_DETECTION_COLOR = (255, 213, 0)
_CURVE_STEPS = 400


@dataclass(frozen=True)
class _ErrorCase:
    sort_key: tuple[bool, float]  # the most severe case sorts first
    sample_index: int
    box: np.ndarray | None
    title: str
    detail: str


def render_report(model: str, evaluator: Evaluator, scores: Scores, rejected: np.ndarray) -> str:
    manifest, part_ids = evaluator.manifest, get_part_ids(evaluator.samples)
    kept_detections = [
        apply_thresholds(detections, np.array(manifest.thresholds)) for detections in evaluator.detections
    ]
    calibration = evaluator.bundle.contents.calibration or {}
    # Thresholds that were fitted to these same parts require a wider bound.
    calibrated_on = calibration.get("data"), calibration.get("side")
    is_calibration_data = calibrated_on == (evaluator.dataset.root.name, evaluator.dataset.split_name)
    tuned_count = calibration["tuned"] if is_calibration_data else 1
    escapes, overkill = compute_part_rates(rejected, evaluator.defective, part_ids, tuned_count)
    precisions = compute_precision_table(evaluator.samples, evaluator.detections, len(manifest.classes))[0].T
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["decimals"] = "{:.3f}".format
    return environment.get_template("report.html").render(
        model=model,
        evaluator=evaluator,
        today=date.today(),
        scores=scores,
        intervals=compute_score_intervals(evaluator.samples, evaluator.detections, manifest),
        confidence=DEFAULT_CONFIDENCE,
        escapes=escapes,
        overkill=overkill,
        calibration=calibration,
        is_calibration_data=is_calibration_data,
        warnings=_list_warnings(evaluator),
        tradeoff_curve=_build_tradeoff_curve(evaluator),
        recall_curves={
            name: _format_points(np.linspace(0, 1, len(curve)), curve)
            for name, curve in zip(manifest.classes, precisions, strict=True)
            if curve[0] >= 0
        },
        confusion=compute_confusion_matrix(evaluator.samples, kept_detections, len(manifest.classes)).tolist(),
        misses=_render_thumbnails(evaluator, kept_detections, _find_misses(evaluator, kept_detections, rejected)),
        false_alarms=_render_thumbnails(
            evaluator, kept_detections, _find_false_alarms(evaluator, kept_detections, rejected)
        ),
    )


def compute_confusion_matrix(samples: list[Sample], detections: list[Detections], class_count: int) -> np.ndarray:
    """Rows are label classes and columns are detected classes. The last row and column are the background."""
    counts = np.zeros((class_count + 1, class_count + 1), int)
    for sample, image_detections in zip(samples, detections, strict=True):
        label_indices = match_detections(sample, image_detections, any_class=True)
        np.add.at(counts, (np.append(sample.class_ids, class_count)[label_indices], image_detections.class_ids), 1)
        np.add.at(counts[:, class_count], np.delete(sample.class_ids, label_indices[label_indices >= 0]), 1)
    return counts


def _list_warnings(evaluator: Evaluator) -> list[str]:
    """Return the first warning of each `Diagnostic.kind`."""
    root = evaluator.dataset.root
    warnings = [diagnostic for diagnostic in evaluator.dataset.diagnostics if diagnostic.severity == "warning"]
    return [
        warning.message if warning.path == root else f"{os.path.relpath(warning.path, root)}: {warning.message}"
        for warning in {warning.kind: warning for warning in reversed(warnings)}.values()
    ]


def _format_points(x_values: np.ndarray, y_values: np.ndarray) -> str:
    return " ".join(f"{x:.4f},{y:.4f}" for x, y in zip(x_values, y_values, strict=True))


def _build_tradeoff_curve(evaluator: Evaluator) -> str | None:
    """Return (overkill, escape rate) points as all thresholds shift together. None unless both can be estimated."""
    margins = compute_margins(evaluator.critical_scores, evaluator.manifest.thresholds)
    defective_margins, good_margins = np.sort(margins[evaluator.defective]), np.sort(margins[~evaluator.defective])
    if not (len(defective_margins) and len(good_margins)):
        return None
    shifts = np.unique(np.append(margins[np.isfinite(margins)], np.inf))
    shifts = shifts[np.unique(np.linspace(0, len(shifts) - 1, _CURVE_STEPS).round().astype(int))]
    return _format_points(
        1 - np.searchsorted(good_margins, shifts) / len(good_margins),
        np.searchsorted(defective_margins, shifts) / len(defective_margins),
    )


def _find_misses(evaluator: Evaluator, kept_detections: list[Detections], rejected: np.ndarray) -> Iterator[_ErrorCase]:
    for index, (sample, detections) in enumerate(zip(evaluator.samples, evaluator.detections, strict=True)):
        label_indices = np.arange(len(sample.boxes))
        missed_indices = np.setdiff1d(label_indices, match_detections(sample, kept_detections[index]))
        # Rules can pass a part whose defects were all detected.
        for label_index in missed_indices if len(missed_indices) or rejected[index] else label_indices:
            box, class_id = sample.boxes[label_index], sample.class_ids[label_index]
            is_match = (compute_box_ious(box[None], detections.boxes)[0] >= MATCH_IOU) & (
                detections.class_ids == class_id
            )
            best_score = float(detections.scores[is_match].max(initial=0))
            title = "Escape" if not rejected[index] else "Missed, but not passed"
            outcome = f"scored {best_score:.3f}" if best_score else "no matching detection"
            detail = f"{evaluator.manifest.classes[class_id]}, {outcome}"
            yield _ErrorCase((rejected[index], best_score), index, box, title, detail)


def _find_false_alarms(
    evaluator: Evaluator, kept_detections: list[Detections], rejected: np.ndarray
) -> Iterator[_ErrorCase]:
    for sample_index, (sample, image_detections) in enumerate(zip(evaluator.samples, kept_detections, strict=True)):
        overkill = rejected[sample_index] and not evaluator.defective[sample_index]
        if (fault_reason := evaluator.fault_reasons[sample_index]) is not None:
            yield _ErrorCase((not overkill, -1), sample_index, None, "Fault", fault_reason)
        for row in np.flatnonzero(match_detections(sample, image_detections) < 0)[:1]:
            class_id, box_score = image_detections.class_ids[row], image_detections.scores[row]
            detail = f"{evaluator.manifest.classes[class_id]}, scored {box_score:.3f}"
            title = "Overkill" if overkill else "False positive"
            yield _ErrorCase((not overkill, -box_score), sample_index, image_detections.boxes[row], title, detail)


def _render_thumbnails(
    evaluator: Evaluator, kept_detections: list[Detections], cases: Iterator[_ErrorCase]
) -> list[dict[str, str]]:
    """Render the most severe cases, at most one per part."""
    worst_by_part: dict[str, _ErrorCase] = {}
    for case in sorted(cases, key=lambda case: case.sort_key):
        worst_by_part.setdefault(evaluator.samples[case.sample_index].part, case)
    thumbnails = []
    for case in list(worst_by_part.values())[:_MAX_THUMBNAILS]:
        sample = evaluator.samples[case.sample_index]
        overlays = [(sample.boxes, LABEL_COLOR), (kept_detections[case.sample_index].boxes, _DETECTION_COLOR)]
        pixels = draw_thumbnail(sample, evaluator.manifest.bit_depth, case.box, overlays, _THUMBNAIL_SIZE)
        thumbnails.append(
            {
                "jpeg": base64.b64encode(encode_image(pixels, ".jpg")).decode(),
                "title": case.title,
                "detail": case.detail,
                "file": os.path.relpath(sample.path, evaluator.dataset.root),
            }
        )
    return thumbnails
