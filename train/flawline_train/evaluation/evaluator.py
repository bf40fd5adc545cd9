"""Running a model on labeled images with the production `Detector`."""

import shutil
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flawline.bundles.bundle import Bundle
from flawline.common.progress import show_progress
from flawline.common.sequences import interleave_sequences
from flawline.detector import Detector
from flawline.errors import BackendError, FrameError
from flawline.loading import MAX_GOLDEN_FRAMES, is_onnx_file, locate_model, open_model
from flawline.result import Result, Verdict
from flawline.tasks.detection.decode import Detections
from flawline.tasks.detection.rules import RuleEvaluator
from flawline_train.data.dataset import Sample, partition_samples
from flawline_train.evaluation.eval_dataset import EvalDataset
from flawline_train.evaluation.metrics import (
    MIN_EVAL_THRESHOLD,
    Scores,
    compute_margins,
    get_defective_mask,
    get_max_scores,
    score_detections,
)

TRAINING_OVERLAP_MESSAGE = (
    "the model was trained on some of these parts; pass the --split that was used for training, or use new parts"
)


def open_model_for_dataset(model: str, dataset: EvalDataset) -> Bundle:
    """Open `model`. A third-party ONNX file gets golden frames from `dataset`, alternating defective and good."""
    if not is_onnx_file(locate_model(model)):
        return open_model(model)
    defective_samples, good_samples = partition_samples(dataset.samples)
    with tempfile.TemporaryDirectory() as golden_directory:
        for index, sample in enumerate(interleave_sequences(defective_samples, good_samples)[:MAX_GOLDEN_FRAMES]):
            shutil.copyfile(sample.path, Path(golden_directory, f"{index}{sample.path.suffix}"))
        return open_model(model, golden_directory)


@dataclass(frozen=True)
class DetectorOptions:
    """The `Detector` arguments that the production line uses."""

    device: str = "auto"
    fit: Any = None
    rules: Path | None = None


class Evaluator:
    """Runs inference once at the lowest thresholds, and derives the verdicts at other thresholds from the results."""

    def __init__(self, bundle: Bundle, dataset: EvalDataset, options: DetectorOptions) -> None:
        self.bundle, self.options = bundle, options
        classes, thresholds = bundle.manifest.classes, bundle.manifest.thresholds
        self.dataset = dataset.remap_classes(classes)
        self.has_training_images = dataset.has_training_images(bundle)
        if self.has_training_images:
            self.dataset = self.dataset.add_warning("trained-on", TRAINING_OVERLAP_MESSAGE)
        self.samples = self.dataset.samples
        self.defective = get_defective_mask(self.samples)
        # Classes that the model lacks are never detected, so their threshold is arbitrary.
        all_thresholds = thresholds + [0.5] * (len(self.dataset.classes) - len(classes))
        self.manifest = bundle.manifest.model_copy(
            update={"classes": self.dataset.classes, "thresholds": all_thresholds}
        )
        self._apply_rules = RuleEvaluator(options.rules, classes)
        results = self._run_detector(self.samples, np.minimum(thresholds, MIN_EVAL_THRESHOLD).tolist())
        self.detections = [
            Detections(result.boxes, result.scores, result.class_ids, result.overflow) for result in results
        ]
        # At such low thresholds an overflow is not a fault: the highest-scoring detections are still listed.
        self.fault_reasons = [
            result.reason if result.verdict == Verdict.FAULT and not result.overflow else None for result in results
        ]
        self.fault_count = sum(reason is not None for reason in self.fault_reasons)
        self.critical_scores = np.array(list(map(self._compute_critical_scores, self.detections, self.fault_reasons)))

    def compute_rejected_mask(self, thresholds: Sequence[float]) -> np.ndarray:
        """Return whether each image is a reject or a fault at `thresholds`."""
        rejected = compute_margins(self.critical_scores[:, : len(thresholds)], thresholds) >= 0
        # A box below its own class's threshold may exceed another's, and rules see only the boxes that remain.
        # Run the detector again on the images where that can change the verdict.
        has_candidate = np.array(
            [detections.scores.max(initial=0) >= min(thresholds) for detections in self.detections]
        )
        if len(rerun_indices := np.flatnonzero(has_candidate if self.options.rules else has_candidate & ~rejected)):
            results = self._run_detector([self.samples[index] for index in rerun_indices], thresholds)
            rejected[rerun_indices] = [result.verdict != Verdict.PASS for result in results]
        return rejected

    def compute_metrics(self, rejected: np.ndarray) -> Scores:
        """Return the metrics, with the escape and overkill rates of the per-image `rejected` mask."""
        return score_detections(self.samples, self.detections, self.manifest, self.critical_scores, rejected)

    def _compute_critical_scores(self, detections: Detections, fault_reason: str | None) -> np.ndarray:
        """Return the highest threshold at which each class rejects the image, or 1 for a fault."""
        critical_scores = get_max_scores(detections, len(self.manifest.classes))
        if fault_reason is not None:
            critical_scores[:] = 1
        elif self.options.rules:
            for class_id in np.unique(detections.class_ids):
                indices = np.flatnonzero(detections.class_ids == class_id)
                rank = bisect_left(range(len(indices)), True, key=partial(self._is_rejected, detections, indices))
                critical_scores[class_id] = detections.scores[indices[rank]] if rank < len(indices) else 0
        return critical_scores

    def _is_rejected(self, detections: Detections, indices: np.ndarray, max_rank: int) -> bool:
        top_indices = indices[: max_rank + 1]
        return bool(self._apply_rules(detections.boxes[top_indices], detections.class_ids[top_indices]))

    def _run_detector(self, samples: Sequence[Sample], thresholds: Sequence[float]) -> list[Result]:
        bundle = replace(self.bundle, manifest=self.bundle.manifest.model_copy(update={"thresholds": list(thresholds)}))
        results: list[Result] = []
        with (
            show_progress("Inspecting", len(samples)) as advance,
            Detector(bundle, self.options.device, fit=self.options.fit, rules=self.options.rules) as detector,
        ):
            self.backend = detector.backend
            try:
                for result in detector.stream(sample.read_pixels(bundle.manifest.bit_depth) for sample in samples):
                    results.append(result)
                    advance()
            except FrameError as error:
                raise error.with_path(samples[len(results)].path) from error
            if detector.failure:
                raise BackendError(detector.failure)
        return results
