"""The parity check: a backend's outputs on the golden frames must match the FP32 reference's."""

import itertools
import logging
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict

from flawline.errors import ParityError
from flawline.imaging.frames import check_frame
from flawline.imaging.geometry import compute_box_ious
from flawline.imaging.windows import Window
from flawline.inference.backend import Backend, ComputePrecision, HeadOutputs, Job, Output
from flawline.inference.golden import Golden
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Decoder, Detections, apply_sigmoid, decode_boxes

_log = logging.getLogger("flawline")
_MAX_LOGIT = 16.0  # beyond this a score is effectively 0 or 1, and an imported ONNX model's logits are clipped


class Parity(BaseModel):
    """A backend's errors relative to the reference, each the maximum over the golden frames."""

    model_config = ConfigDict(frozen=True)

    logit: float  # the root mean square error of all class logits
    score: float  # the maximum absolute error of any score
    box: float  # the mean edge error of the top-scoring anchors' boxes, as a fraction of the box size


# Resizing rounds differently on each backend, which sets the lower bound for fp32.
TOLERANCES: dict[ComputePrecision, Parity] = {
    "fp32": Parity(logit=0.05, score=0.02, box=0.01),
    "fp16": Parity(logit=0.1, score=0.04, box=0.02),
    "bf16": Parity(logit=0.2, score=0.08, box=0.03),
    "int8": Parity(logit=0.6, score=0.15, box=0.1),
}


def check_parity(backend: Backend, golden: Golden, manifest: Manifest, *, single_round: bool = False) -> Parity:
    """Run every golden frame in every slot and at every batch index. Return the errors, or raise `ParityError`.

    With `single_round`, each slot runs once, on a different frame: enough to warm up a backend that has passed before.
    """
    checker = _ParityChecker(backend, golden, manifest)
    if not checker.has_distinct_outputs():
        _log.warning("the model has nearly the same output on all its golden frames; check that it has been trained")
    sequences = itertools.count(1)
    errors = []
    for round_index, slot in itertools.product(range(1 if single_round else len(golden.frames)), range(backend.depth)):
        indices = [
            (round_index + slot + batch_index) % len(golden.frames) for batch_index in range(backend.max_batch_size)
        ]
        frames = [check_frame(golden.frames[index], manifest) for index in indices]
        jobs = [
            Job(next(sequences), frame, [Window.from_full_frame(frame.size, manifest.input_size)]) for frame in frames
        ]
        backend.start_jobs(slot, jobs)
        for index, job, output, head in zip(
            indices, jobs, backend.finish_jobs(slot), backend.copy_head_outputs(slot), strict=True
        ):
            errors.append(checker.check_output(index, job, output, head))
    return Parity(**{name: max(getattr(error, name) for error in errors) for name in Parity.model_fields})


@dataclass
class _ParityChecker:
    backend: Backend
    golden: Golden
    manifest: Manifest

    def __post_init__(self) -> None:
        self.decoder = Decoder(self.manifest)
        self.tolerance = self._tighten_tolerance(TOLERANCES[self.backend.precision])

    def _tighten_tolerance(self, max_tolerance: Parity) -> Parity:
        """Limit tolerances to half the output's amplitude, which for a weak model can be below `max_tolerance`."""
        logits = self.golden.class_logits.astype(np.float32).clip(-_MAX_LOGIT, _MAX_LOGIT)
        levels = (logits[:, self.decoder.anchors[:, 2] == stride] for stride in self.manifest.strides)
        centred_logits = np.concatenate([level - level.mean((0, 1)) for level in levels], axis=1)  # without biases
        logit_rms = float(np.sqrt(np.square(centred_logits).mean((1, 2))).max())
        max_score, min_tolerance = float(apply_sigmoid(logits.max())), TOLERANCES["fp16"]
        return Parity(
            logit=min(max_tolerance.logit, max(logit_rms / 2, min_tolerance.logit)),
            score=min(max_tolerance.score, max(max_score / 2, min_tolerance.score)),
            box=max_tolerance.box,
        )

    def has_distinct_outputs(self) -> bool:
        """Return True if repeating the first golden frame's output would fail the check on another frame."""
        first_logits, *other_logits = self.golden.class_logits
        errors = (_compute_logit_errors(first_logits, logits) for logits in other_logits)
        return any(logit > self.tolerance.logit or score > self.tolerance.score for logit, score in errors)

    def check_output(self, index: int, job: Job, output: Output, head: HeadOutputs) -> Parity:
        """Check the raw outputs and the detections of golden frame `index`, so verdicts differ only near thresholds."""
        box_logits, class_logits = head
        expected_logits = self.golden.class_logits[index]
        if output.sequence != job.sequence:
            raise self._build_error(
                index, f"output of a previous frame: sequence number {output.sequence}, expected {job.sequence}"
            )
        if class_logits.shape != expected_logits.shape:
            raise self._build_error(
                index, f"class_logits has shape {class_logits.shape}, expected {expected_logits.shape}"
            )
        if not (output.finite and np.isfinite(class_logits).all() and np.isfinite(box_logits).all()):
            raise self._build_error(index, "the output contains NaN or infinite values")
        logit_error, score_error = _compute_logit_errors(expected_logits, class_logits)
        errors = Parity(logit=logit_error, score=score_error, box=self._compute_box_error(index, box_logits))
        for name, limit in self.tolerance:
            if (error := getattr(errors, name)) > limit:
                raise self._build_error(index, f"{name} error {error:.3g} exceeds the tolerance {limit:.3g}")
        expected, actual = self.decoder(box_logits, class_logits), output.detections[0]
        if expected.overflow != actual.overflow or not (_is_subset(actual, expected) and _is_subset(expected, actual)):
            raise self._build_error(index, f"its {len(actual.boxes)} detections do not match its decoded logits")
        return errors

    def _compute_box_error(self, index: int, box_logits: np.ndarray) -> float:
        """Return the larger mean error: over the top-scoring anchors, or over those of them that are detections."""
        top_indices, expected_boxes = self.golden.anchors[index], self.golden.boxes[index]
        anchors = self.decoder.anchors[top_indices]
        box_sizes = np.maximum(np.tile(expected_boxes[:, 2:] - expected_boxes[:, :2], 2), 2 * anchors[:, 2:])
        actual_boxes = decode_boxes(box_logits[top_indices], anchors, self.manifest.box_bins)
        edge_errors = np.abs(actual_boxes - expected_boxes) / box_sizes
        is_detection = (self.golden.class_logits[index][top_indices] >= self.decoder.logit_thresholds).any(1)
        return float(max(edge_errors.mean(), edge_errors[is_detection].mean() if is_detection.any() else 0))

    def _build_error(self, index: int, reason: str) -> ParityError:
        hint = {
            "int8": "calibrate on more images, or export without --int8",
            "fp16": "build it again, in FP32 or with --plugins none",
        }.get(self.backend.precision, "export or build the model again")
        return ParityError(f"{self.backend.name} fails the parity check on golden frame {index}: {reason}", hint=hint)


def _is_subset(subset: Detections, superset: Detections) -> bool:
    """Return True if `superset` has a match for all of `subset`, or overflowed, when ties decide what is listed."""
    if superset.overflow:
        return True
    same_box = (compute_box_ious(subset.boxes, superset.boxes) > 0.9) | (
        np.abs(subset.boxes[:, None] - superset.boxes).max(-1) < 0.5
    )
    matches = same_box & (subset.class_ids[:, None] == superset.class_ids)
    return bool((matches & (np.abs(subset.scores[:, None] - superset.scores) < 0.01)).any(1).all())


def _compute_logit_errors(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """Return the root mean square logit error and the maximum score error."""
    expected, actual = (logits.astype(np.float32).clip(-_MAX_LOGIT, _MAX_LOGIT) for logits in (expected, actual))
    logit_error = np.sqrt(np.square(expected - actual).mean())
    return float(logit_error), float(np.abs(apply_sigmoid(expected) - apply_sigmoid(actual)).max())
