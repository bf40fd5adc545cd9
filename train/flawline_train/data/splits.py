"""Grouped, stratified splits: all images of one part are in the same split."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from flawline.common.progress import show_progress
from flawline_train.data.file_index import normalize_name
from flawline_train.data.validation.diagnostics import Diagnostic
from flawline_train.data.validation.near_duplicates import group_near_duplicates
from flawline_train.data.validation.scan import DatasetScan, ImageRecord, scan_dataset

VALIDATION_FRACTION = 0.2


def scan_and_split_dataset(
    data: Path,
    split_csv: Path | None = None,
    good_directories: Sequence[Path] = (),
    parts_csv: Path | None = None,
    bit_depth: int | None = None,
    *,
    use_dataset_split: bool = True,
) -> DatasetScan:
    """Return a scan in which every usable record has a part ID and a split. See `scan_dataset` for the arguments."""
    scan = scan_dataset(data, split_csv, good_directories, parts_csv, bit_depth, use_dataset_split=use_dataset_split)
    assign_part_ids(scan)
    assign_splits(scan)
    return scan


def assign_part_ids(scan: DatasetScan) -> None:
    """Assign each missing part ID: that of the image's near-duplicates, or a new one. Idempotent."""
    # Sorting by digest makes the result independent of file names.
    records = sorted(scan.get_usable_records(), key=lambda record: record.digest)
    if all(record.part for record in records):
        return
    fingerprints = [record.fingerprint for record in records if record.fingerprint]
    with show_progress("Grouping images by part"):
        group_ids = group_near_duplicates(fingerprints, [_get_grouping_keys(record) for record in records])
    part_id_by_group: dict[int, str] = {}
    for record, group_id in sorted(zip(records, group_ids, strict=True), key=lambda pair: not pair[0].part):
        part_id = part_id_by_group.setdefault(group_id, record.part or os.path.relpath(record.path, scan.root))
        record.part = record.part or part_id


def _get_grouping_keys(record: ImageRecord) -> list[Hashable]:
    """Return keys that only images of the same part share. Roboflow names its augmented copies `original.rf.hash`."""
    original_name, separator, _ = record.path.name.partition(".rf.")
    return [record.digest, *([("part", record.part)] if record.part else []), *([original_name] if separator else [])]


def assign_splits(scan: DatasetScan) -> None:
    """Assign each missing split: that of the part's other images, or else stratified by rarest class. Idempotent."""
    if all(record.split for record in scan.get_usable_records()):
        return
    assign_part_ids(scan)
    records_by_part: dict[str, list[ImageRecord]] = defaultdict(list)
    for record in scan.get_usable_records():
        records_by_part[record.part].append(record)
    part_counts = Counter(name for records in records_by_part.values() for name in _get_class_names(records))
    strata: dict[str, list[list[ImageRecord]]] = defaultdict(list)
    for records in records_by_part.values():
        if splits := {record.split for record in records if record.split}:
            _set_default_split(records, "train" if "train" in splits else max(splits))
        else:
            strata[min(sorted(_get_class_names(records)), key=part_counts.__getitem__, default="")].append(records)
    for parts in strata.values():
        # Sorting by pixel digest keeps the split stable when files are renamed or moved.
        parts.sort(key=lambda records: min(record.digest for record in records))
        target_count, val_count = VALIDATION_FRACTION * sum(map(len, parts)), 0
        for records in parts:
            is_val = val_count + len(records) / 2 <= target_count
            val_count += len(records) * is_val
            _set_default_split(records, "val" if is_val else "train")
        if not val_count and len(parts) > 1:
            for record in min(parts, key=len):
                record.split = "val"


def count_leaked_images(scan: DatasetScan) -> int:
    """Count the validation images of a `scan_and_split_dataset` result whose part is also in the training split."""
    training_parts = {record.part for record in scan.get_usable_records("train")}
    return sum(record.part in training_parts for record in scan.get_usable_records("val"))


def check_leakage(scan: DatasetScan) -> list[Diagnostic]:
    if not (leaked_count := count_leaked_images(scan)):
        return []
    val_count = len(scan.get_usable_records("val"))
    message = (
        f"{leaked_count} of {val_count} validation images ({leaked_count / val_count:.1%}) show a part that is also "
        "in the training split, which inflates the metrics; run `flawline data split` to split by part"
    )
    return [Diagnostic("warning", "leak", scan.root, message)]


def _get_class_names(records: Sequence[ImageRecord]) -> set[str]:
    return {normalize_name(label.name) for record in records for label in record.labels}


def _set_default_split(records: Sequence[ImageRecord], split: str) -> None:
    for record in records:
        record.split = record.split or split
