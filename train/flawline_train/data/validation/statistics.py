"""The statistics and diagnostics that `flawline data check` reports."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from flawline.imaging.geometry import Letterbox, Size
from flawline_train.data.dataset import compute_default_input_size
from flawline_train.data.file_index import normalize_name
from flawline_train.data.loader import collect_training_diagnostics
from flawline_train.data.splits import count_leaked_images
from flawline_train.data.validation.diagnostics import SEVERITIES, Diagnostic
from flawline_train.data.validation.scan import DatasetScan, ImageRecord

# In input pixels. The network's finest feature map has a stride of 8.
_MIN_BOX_LENGTH, _MIN_BOX_WIDTH = 6, 1


def audit_dataset(scan: DatasetScan, input_size: Size | None) -> tuple[dict[str, Any], list[Diagnostic]]:
    """Return JSON-serializable statistics for a `scan_and_split_dataset` result, and the diagnostics, errors first.

    Box sizes are checked at `input_size`, which defaults to the size that training would select.
    """
    # Training never reads the test split, so errors there don't affect `is_trainable`.
    test_diagnostics = [entry for record in scan.records if record.split == "test" for entry in record.diagnostics]
    diagnostics = collect_training_diagnostics(scan)
    is_trainable = all(diagnostic.severity != "error" for diagnostic in diagnostics)
    diagnostics += [*test_diagnostics, *_check_duplicate_images(scan), *_check_class_coverage(scan)]
    if training_samples := scan.build_samples(scan.get_usable_records("train") or scan.get_usable_records()):
        diagnostics += _check_box_sizes(scan, input_size or compute_default_input_size(training_samples))
    samples = scan.build_samples(scan.get_usable_records())
    boxes = np.concatenate([np.empty((0, 4)), *(sample.boxes for sample in samples)])
    class_ids = np.concatenate([np.empty(0, int), *(sample.class_ids for sample in samples)])
    box_lengths = (boxes[:, 2:] - boxes[:, :2]).max(1)
    lengths_by_class = {name: box_lengths[class_ids == index] for index, name in enumerate(scan.classes)}
    split_sizes = Counter(record.split for record in scan.get_usable_records())
    statistics = {
        "format": scan.format,
        "trainable": is_trainable,
        "images": len(scan.records),
        "left_out": len(scan.records) - len(samples),
        "good": sum(not len(sample.boxes) for sample in samples),
        "parts": len({sample.part for sample in samples}),
        "channels": scan.channels,
        "bit_depth": scan.bit_depth,
        "boxes": len(boxes),
        "classes": {name: len(lengths) for name, lengths in lengths_by_class.items()},
        "box_sizes": {
            name: np.quantile(lengths, [0, 0.5, 1]).round(1).tolist()
            for name, lengths in lengths_by_class.items()
            if len(lengths)
        },
        "split": "given" if scan.has_predefined_split else "made",
        "sides": {split: split_sizes[split] for split in ("train", "val", "test") if split_sizes[split]},
        "leak": count_leaked_images(scan) / split_sizes["val"] if split_sizes["val"] else None,
    }
    return statistics, sorted(diagnostics, key=lambda entry: (SEVERITIES.index(entry.severity), entry.kind))


def _check_duplicate_images(scan: DatasetScan) -> Iterator[Diagnostic]:
    record_by_digest: dict[bytes, ImageRecord] = {}
    for record in scan.get_usable_records():
        if (original := record_by_digest.setdefault(record.digest, record)) is record:
            continue
        category, message = "duplicate-image", f"has the same pixels as {os.path.relpath(original.path, scan.root)}"
        if original.split != record.split:
            category, message = "two-splits", f"{message}, which is in {original.split}, not {record.split}"
        if _round_labels(original) != _round_labels(record):
            message += ", but different labels"
        yield Diagnostic("warning", category, record.path, f"{message}; remove one of them")


def _round_labels(record: ImageRecord) -> set[tuple[object, ...]]:
    return {(normalize_name(label.name), *map(round, label.box)) for label in record.labels}


def _check_box_sizes(scan: DatasetScan, input_size: Size) -> Iterator[Diagnostic]:
    for record in scan.get_usable_records():
        scale = max(Letterbox.from_sizes(record.size, input_size).scale)
        for label in record.labels:
            left, top, right, bottom = label.box
            width, length = sorted([(right - left) * scale, (bottom - top) * scale])
            if length < _MIN_BOX_LENGTH or width < _MIN_BOX_WIDTH:
                message = (
                    f"{label.name} box is {length:.1f}x{width:.1f} px at input size {input_size[0]}x{input_size[1]}, "
                    "too small to detect; train with a larger --size, or with --tile-scale"
                )
                yield label.location.create_diagnostic("warning", "too-small", message)


def _check_class_coverage(scan: DatasetScan) -> Iterator[Diagnostic]:
    """Warn if a class is missing from the training or validation split, or the validation split has no good part."""
    splits_by_class = defaultdict(set)
    for record in scan.get_usable_records():
        for label in record.labels:
            splits_by_class[normalize_name(label.name)].add(record.split)
    for name in scan.classes:
        if missing_splits := [
            split for split in ("train", "val") if split not in splits_by_class[normalize_name(name)]
        ]:
            message = f"class {name!r} has no box in {' or '.join(missing_splits)}; label more parts of this class"
            yield Diagnostic("warning", "rare-class", scan.root, message)
    if all(record.labels for record in scan.get_usable_records("val")):
        message = "the validation split has no good part, so overkill can't be measured; add some with --good DIR"
        yield Diagnostic("warning", "no-good-parts", scan.root, message)
