"""Selecting a model's thresholds on labeled parts, and checking whether the data supports the escape limit."""

from dataclasses import dataclass

from flawline.common.progress import show_progress
from flawline.errors import DataError
from flawline_train.evaluation.binomial_bounds import PartRate, compute_min_parts, compute_part_rates
from flawline_train.evaluation.bootstrap import get_part_ids
from flawline_train.evaluation.eval_dataset import MAX_LEAK_FRACTION, EvalDataset
from flawline_train.evaluation.evaluator import TRAINING_OVERLAP_MESSAGE, Evaluator
from flawline_train.evaluation.metrics import get_defective_mask
from flawline_train.evaluation.thresholds import choose_thresholds

_MIN_DEFECTIVE_PARTS = 10


@dataclass(frozen=True)
class Calibration:
    """The calibration record in a bundle's manifest. The fields are JSON keys."""

    data: str
    side: str
    images: int
    backend: str
    rules: str | None
    max_escape: float
    confidence: float
    thresholds: dict[str, float]
    tuned: int
    escapes: PartRate
    overkill: PartRate
    leak: float | None
    supported: bool  # whether the data supports `max_escape`
    bad_parts_needed: int  # to support `max_escape` with zero escapes
    notes: list[str]


def check_defective_part_count(dataset: EvalDataset, max_escape: float, confidence: float) -> None:
    """Raise DataError if `dataset` has too few defective parts to select thresholds. Call this before inference."""
    part_count = len(set(get_part_ids(dataset.samples)[get_defective_mask(dataset.samples)]))
    if part_count < _MIN_DEFECTIVE_PARTS:
        raise DataError(
            f"split {dataset.split_name!r} has {part_count} defective part(s), too few to estimate escapes, so the "
            "thresholds are unchanged",
            path=dataset.root,
            hint=f"provide at least {_MIN_DEFECTIVE_PARTS}, and {compute_min_parts(max_escape, 0, confidence)} "
            f"to support a claim of {max_escape * 100:g}%",
        )


def calibrate_thresholds(evaluator: Evaluator, max_escape: float, confidence: float) -> Calibration:
    """Select the thresholds, and bound the escape and overkill rates that they produce."""
    dataset, manifest, defective = evaluator.dataset, evaluator.bundle.manifest, evaluator.defective
    critical_scores, part_ids = evaluator.critical_scores[:, : len(manifest.classes)], get_part_ids(evaluator.samples)
    with show_progress("Searching for thresholds"):
        choice = choose_thresholds(critical_scores, defective, part_ids, manifest.thresholds, max_escape, confidence)
    # Only a class's own defects limit its threshold from above, so never raise the threshold of a class with none.
    labeled_ids = {class_id for sample in evaluator.samples for class_id in sample.class_ids.tolist()}
    thresholds = [
        threshold if class_id in labeled_ids else min(threshold, manifest.thresholds[class_id])
        for class_id, threshold in enumerate(choice.thresholds)
    ]
    rejected = evaluator.compute_rejected_mask(thresholds)
    escapes, overkill = compute_part_rates(rejected, defective, part_ids, choice.tuned_count, confidence)
    min_part_count, claim = compute_min_parts(max_escape, 0, confidence), f"at most {max_escape * 100:g}% escapes"
    violations = []
    if escapes.parts < min_part_count:
        violations.append(
            f"{escapes.parts} defective parts are too few to support {claim}: that requires {min_part_count} "
            "distinct parts with no escape."
        )
    if (escapes.bound or 1) > max_escape and escapes.failed:
        violations.append(
            f"{escapes.failed} defective part(s) pass even at the lowest thresholds: train on more similar parts. "
            f"With that many escapes, {claim} requires {compute_min_parts(max_escape, escapes.failed, confidence)} "
            "defective parts."
        )
    if (dataset.leak_fraction or 0) > MAX_LEAK_FRACTION:
        violations.append(
            f"{dataset.leak_fraction:.0%} of the images show a part that is in the training split, so the bounds are "
            "not valid for new parts."
        )
    if evaluator.has_training_images:
        violations.append(f"The bounds are not valid, because {TRAINING_OVERLAP_MESSAGE}.")
    notes = []
    if not overkill.parts:
        notes.append("There are no good parts, so overkill cannot be estimated, and no threshold was raised.")
    elif (overkill.rate or 0) > 0.5:
        notes.append("These thresholds reject over 50% of the good parts: improve the model before deploying it.")
    if unlabeled_names := [name for class_id, name in enumerate(manifest.classes) if class_id not in labeled_ids]:
        notes.append(
            f"No part is labeled {', '.join(unlabeled_names)}, so the escape rates of these classes are unknown, and "
            "their thresholds were not raised."
        )
    if evaluator.fault_count:
        first_reason = next(filter(None, evaluator.fault_reasons))
        notes.append(f"{evaluator.fault_count} image(s) are faults, which never pass: {first_reason}.")
    return Calibration(
        data=dataset.root.name,
        side=dataset.split_name,
        images=len(evaluator.samples),
        backend=evaluator.backend,
        rules=evaluator.options.rules.name if evaluator.options.rules else None,
        max_escape=max_escape,
        confidence=confidence,
        thresholds=dict(zip(manifest.classes, thresholds, strict=True)),
        tuned=choice.tuned_count,
        escapes=escapes,
        overkill=overkill,
        leak=dataset.leak_fraction,
        supported=not violations and (escapes.bound or 1) <= max_escape,
        bad_parts_needed=min_part_count,
        notes=violations + notes,
    )
