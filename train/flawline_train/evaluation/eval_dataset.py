"""The labeled images that a model is evaluated on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from flawline.bundles.bundle import Bundle
from flawline.errors import ConfigError, DataError
from flawline_train.data.dataset import Sample
from flawline_train.data.file_index import normalize_name
from flawline_train.data.loader import report_diagnostics
from flawline_train.data.splits import assign_part_ids, assign_splits
from flawline_train.data.training_digests import compute_training_overlap
from flawline_train.data.validation.diagnostics import Diagnostic
from flawline_train.data.validation.scan import compute_pixel_digest, scan_dataset

MAX_LEAK_FRACTION = 0.05

_SPLIT_NAMES = ("val", "test", "train", "all")


@dataclass(frozen=True)
class EvalDataset:
    root: Path
    split_name: str
    classes: list[str]
    samples: list[Sample]
    leak_fraction: float | None  # of the samples whose part is in the training split; None unless `by_part` is set
    diagnostics: list[Diagnostic]

    def has_training_images(self, bundle: Bundle) -> bool:
        """Also checks the golden frames, which are training images, for models that store no training digests."""
        if (profile := bundle.manifest.training_frames) is None:
            return False
        golden_digests = set(map(compute_pixel_digest, bundle.golden().frames))
        has_golden_frame = any(sample.digest in golden_digests for sample in self.samples)
        return has_golden_frame or compute_training_overlap(profile, self.samples) > MAX_LEAK_FRACTION

    def add_warning(self, category: str, message: str) -> Self:
        """Print a warning, and return a copy that lists it."""
        report_diagnostics([diagnostic := Diagnostic("warning", category, self.root, message)])
        return replace(self, diagnostics=[*self.diagnostics, diagnostic])

    def remap_classes(self, classes: Sequence[str]) -> Self:
        """Return a copy with the model's class ids. Unknown classes are appended, so their boxes count as missed."""
        ids_by_name = {normalize_name(name): index for index, name in enumerate(classes)}
        # YOLO labels with no names have only numbers.
        if ids_by_name.keys().isdisjoint(map(normalize_name, self.classes)):
            ids_by_name = {str(index): index for index in range(len(classes))}
        used_ids = {class_id for sample in self.samples for class_id in sample.class_ids}
        used_names = [self.classes[class_id] for class_id in sorted(used_ids)]
        unknown_names = [name for name in used_names if normalize_name(name) not in ids_by_name]
        message = f"the model has no class {', '.join(map(repr, unknown_names))} (it has {', '.join(classes)})"
        if unknown_names and unknown_names == used_names and "unknown" not in classes:
            raise DataError(
                message, path=self.root, hint="rename the classes, or pass a model trained on these classes"
            )
        ids_by_name |= {normalize_name(name): index for index, name in enumerate(unknown_names, len(classes))}
        lookup = np.array([ids_by_name.get(normalize_name(name), -1) for name in self.classes], np.int32)
        samples = [replace(sample, class_ids=lookup[sample.class_ids]) for sample in self.samples]
        remapped = replace(self, classes=[*classes, *unknown_names], samples=samples)
        if unknown_names:
            return remapped.add_warning("foreign-class", f"{message}; such boxes count as missed")
        return remapped


def load_eval_dataset(
    dataset_path: Path,
    split_file: Path | None,
    good_directories: Sequence[Path] = (),
    parts_file: Path | None = None,
    split_name: str = "val",
    by_part: bool = False,
) -> EvalDataset:
    """Load one split. `by_part` also reads the other splits, to group images by part and detect training leakage."""
    if split_name not in _SPLIT_NAMES:
        raise ConfigError(f"--side must be one of {', '.join(_SPLIT_NAMES)}, got {split_name!r}")
    split_names = () if split_name == "all" else (split_name,)
    scan = scan_dataset(
        dataset_path,
        split_file,
        good_directories,
        parts_file,
        only_split=None if by_part or not split_names else split_name,
    )
    if split_names:
        assign_splits(scan)
    records, leak_fraction = scan.get_usable_records(*split_names), None
    diagnostics = scan.get_diagnostics(*split_names, *(["unlisted"] if split_names else []))
    if split_names and not scan.has_predefined_split and records:
        message = (
            f"has no split, so this uses the {len(records)} of {len(scan.get_usable_records())} images that "
            f"`flawline train` assigns to {split_name}; if the model was not trained on this dataset, pass --side all"
        )
        diagnostics.append(Diagnostic("warning", "made-split", scan.root, message))
    if by_part and records:
        assign_part_ids(scan)
        training_parts = (
            {record.part for record in scan.get_usable_records("train")}
            if split_names or scan.has_predefined_split
            else set()
        )
        if leak_fraction := sum(record.part in training_parts for record in records) / len(records):
            message = (
                f"{leak_fraction:.1%} of these images show a part that is in the training split, which inflates the "
                "metrics; use parts that the model was not trained on"
            )
            diagnostics.append(Diagnostic("warning", "leak", scan.root, message))
    report_diagnostics(diagnostics)
    if not records:
        raise DataError(
            f"split {split_name!r} has no usable image, so neither escapes nor overkill can be estimated",
            path=dataset_path,
            hint="add parts, or pass --side all",
        )
    return EvalDataset(scan.root, split_name, scan.classes, scan.build_samples(records), leak_fraction, diagnostics)
