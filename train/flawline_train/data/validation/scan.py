"""The dataset scan, which reads every image and label once and collects diagnostics."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from flawline.common.progress import track_progress
from flawline.errors import ConfigError, DataError
from flawline.imaging.frames import MIN_FRAME_SIZE, convert_channels
from flawline.imaging.geometry import Size
from flawline_train.data.csv_files import read_part_ids, read_splits
from flawline_train.data.dataset import Sample
from flawline_train.data.file_index import (
    FileIndex,
    is_good_name,
    list_files,
    make_absolute,
    normalize_name,
    read_dataset_image,
)
from flawline_train.data.readers import open_label_source
from flawline_train.data.readers.base import Annotation, Label
from flawline_train.data.validation.diagnostics import Diagnostic, InvalidFileError
from flawline_train.data.validation.labels import validate_labels
from flawline_train.data.validation.near_duplicates import Fingerprint, compute_fingerprint

_UINT16_BIT_DEPTHS = (10, 12, 14, 16)  # camera bit depths that are stored in 16-bit files
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset({".avif", ".dib", ".gif", ".heic", ".jfif", ".jp2", ".pgm", ".ppm", ".webp"})
_COLOR_TOLERANCE = 2  # levels by which a grayscale image's channels may differ after compression
_THREAD_COUNT = min(8, os.cpu_count() or 1)


@dataclass(eq=False)
class ImageRecord:
    """The scan results for one image."""

    path: Path
    split: str | None = None  # "train", "val", "test" or "unlisted"; None if unassigned
    part: str = ""  # the part ID; empty if unassigned
    is_usable: bool = False
    labels: list[Label] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    size: Size = (0, 0)
    is_color: bool = False
    bit_depth: int = 8  # the minimum for the largest pixel value; above 8 for any 16-bit file
    digest: bytes = b""  # SHA-256 of the pixels
    fingerprint: Fingerprint | None = None

    def add_warning(self, category: str, message: str) -> None:
        self.diagnostics.append(Diagnostic("warning", category, self.path, message))


@dataclass
class DatasetScan:
    root: Path
    format: str
    classes: list[str]
    records: list[ImageRecord]
    diagnostics: list[Diagnostic]  # dataset-level only; each record has its own
    has_predefined_split: bool  # the dataset or the split CSV defines a validation split
    declared_bit_depth: int | None

    def get_usable_records(self, *splits: str) -> list[ImageRecord]:
        """Return the usable records in `splits`; by default, in all splits."""
        return [record for record in self.records if record.is_usable and (not splits or record.split in splits)]

    def build_samples(self, records: Iterable[ImageRecord]) -> list[Sample]:
        class_ids = {normalize_name(name): index for index, name in enumerate(self.classes)}
        return [
            Sample(
                record.path,
                record.size,
                np.array([label.box for label in record.labels], np.float32).reshape(-1, 4),
                np.array([class_ids[normalize_name(label.name)] for label in record.labels], np.int32),
                record.part or os.path.relpath(record.path, self.root),
                record.digest,
            )
            for record in records
        ]

    def get_diagnostics(self, *splits: str) -> list[Diagnostic]:
        """Return the dataset-level diagnostics, and those of the images that are in `splits` or unassigned."""
        records = [record for record in self.records if not splits or record.split in (*splits, None)]
        return self.diagnostics + [diagnostic for record in records for diagnostic in record.diagnostics]

    @property
    def channels(self) -> Literal[1, 3]:
        return 3 if any(record.is_color for record in self.get_usable_records()) else 1

    @property
    def bit_depth(self) -> int:
        return self.declared_bit_depth or max((record.bit_depth for record in self.get_usable_records()), default=8)

    @property
    def bit_depth_guessed(self) -> bool:
        return not self.declared_bit_depth and self.bit_depth > 8


def scan_dataset(
    data: Path,
    split_csv: Path | None = None,
    good_directories: Sequence[Path] = (),
    parts_csv: Path | None = None,
    bit_depth: int | None = None,
    *,
    only_split: str | None = None,
    use_dataset_split: bool = True,
) -> DatasetScan:
    """Read and validate a dataset. Records get only declared splits and part IDs; see `scan_and_split_dataset`.

    Args:
        data: The directory that contains the images and labels, or a data.yaml.
        split_csv: A file with rows of path,split, which overrides the dataset's own split.
        good_directories: Directories of additional good parts.
        parts_csv: A file with rows of path,part.
        bit_depth: The camera's bit depth, or None to infer it.
        only_split: Read this split alone, if a validation split is declared and every image has a split.
        use_dataset_split: If False, ignore the splits that the dataset's files and directory names define.
    """
    if bit_depth not in (None, 8, *_UINT16_BIT_DEPTHS):
        raise ConfigError(
            f"--bit-depth must be one of 8, {', '.join(map(str, _UINT16_BIT_DEPTHS))}, got {bit_depth}",
            hint="specify the camera's bit depth",
        )
    file_index, source = open_label_source(make_absolute(data))
    root, good_indexes = file_index.root, list(map(_index_good_directory, good_directories))
    declared_good_images = dict.fromkeys(image for index in good_indexes for image in index.images)
    good_directory_by_image = {
        image: directory for image in file_index.images if (directory := file_index.find_good_directory(image))
    }
    if not (source.annotations or declared_good_images or good_directory_by_image):
        raise DataError(
            "no YOLO, COCO, VOC, LabelMe or mask labels found",
            path=data,
            hint="specify the directory that contains both the images and the labels",
        )
    merged_index = FileIndex(root, list(dict.fromkeys([*file_index.images, *declared_good_images])))
    listed_splits = read_splits(split_csv, merged_index) if split_csv else source.splits if use_dataset_split else {}
    part_ids = read_part_ids(parts_csv, merged_index) if parts_csv else {}
    records = [ImageRecord(image, part=part_ids.get(image, "")) for image in merged_index.images]
    for record in records:
        if splits := listed_splits.get(record.path):
            record.split = min(splits, key=["train", "val", "test"].index)
            if len(set(splits)) > 1:
                record.add_warning(
                    "two-splits", f"listed in {' and '.join(sorted(set(splits)))}; assigned to {record.split} only"
                )
        elif not listed_splits:
            if use_dataset_split and record.path.is_relative_to(root):
                record.split = file_index.infer_split(record.path)
        elif record.path not in declared_good_images:
            record.split = "unlisted"
            record.add_warning("unlisted", f"not listed in {split_csv or 'any split'}; skipped")
    # An anomaly detection layout has only good parts in its training split, so a detector needs a new split.
    labeled_splits = {record.split for record in records if record.path in source.annotations}
    if not listed_splits and "train" not in labeled_splits and any(record.split == "train" for record in records):
        for record in records:
            record.split = None
    _apply_validation_fallback(records)
    has_val_split = any(record.split == "val" for record in records)
    if only_split and has_val_split and all(record.split for record in records):
        records = [record for record in records if record.split == only_split]

    def scan_record(record: ImageRecord) -> None:
        path = record.path
        _load_record(
            record, source.annotations.get(path), path in declared_good_images, path in good_directory_by_image
        )
        if bit_depth and record.bit_depth > bit_depth:
            message = (
                f"pixel values require {record.bit_depth} bits, but --bit-depth is {bit_depth}; "
                "increase --bit-depth, or remove the image"
            )
            record.diagnostics.append(Diagnostic("error", "too-deep", path, message))
            record.is_usable = False

    listed_records = [record for record in records if record.split != "unlisted"]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(track_progress(pool.map(scan_record, listed_records), "Reading images", len(listed_records)))
    _validate_good_directories(records, good_directory_by_image)
    classes, diagnostics = _resolve_classes(source.classes, source.format, records)
    diagnostics += [
        Diagnostic(
            "warning", "other-image", path, "not a JPEG, PNG, BMP or TIFF image, so it is skipped; save it as PNG"
        )
        for path in dict.fromkeys(path for index in (file_index, *good_indexes) for path in index.files)
        if path.suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES
    ]
    return DatasetScan(
        root, source.format, classes, records, source.diagnostics + diagnostics, has_val_split, bit_depth
    )


def compute_pixel_digest(pixels: np.ndarray) -> bytes:
    """Return the SHA-256 of `pixels`. A grayscale image has the same digest with one channel or three."""
    return hashlib.sha256(
        np.ascontiguousarray(pixels if _is_color(pixels) else convert_channels(pixels, 1)).data
    ).digest()


def _is_color(pixels: np.ndarray) -> bool:
    return (
        pixels.ndim == 3
        and cv2.norm(pixels, convert_channels(convert_channels(pixels, 1), 3), cv2.NORM_INF) > _COLOR_TOLERANCE
    )


def _index_good_directory(directory: Path) -> FileIndex:
    directory = make_absolute(directory)
    if not (file_index := FileIndex(directory, list_files([directory]))).images:
        raise DataError(
            "contains no JPEG, PNG, BMP or TIFF images", path=directory, hint="pass a directory of good parts to --good"
        )
    return file_index


def _validate_good_directories(records: list[ImageRecord], directory_by_image: dict[Path, Path]) -> None:
    """Skip the unlabeled images in a directory that has a good-part name but contains labeled defects.

    There, `normal` may denote a lighting setup and `ok` a reviewed batch, so a missing label doesn't imply a good part.
    """
    records = [record for record in records if record.path in directory_by_image]
    defect_directories = {directory_by_image[record.path] for record in records if record.labels}
    for record in records:
        directory = directory_by_image[record.path]
        if directory in defect_directories and any(entry.kind == "good-folder" for entry in record.diagnostics):
            record.is_usable, record.diagnostics = False, []
            record.add_warning("no-label", f"no labels; skipped, because {directory.name} also contains defects")


def _apply_validation_fallback(records: list[ImageRecord]) -> None:
    """Without a validation split, use the test split. Without either, unassign the records so that they are split."""
    splits = {record.split for record in records}
    if "val" not in splits:
        replacements = {"test": "val"} if "test" in splits else {"train": None}
        for record in records:
            record.split = replacements.get(record.split or "", record.split)


def _load_record(
    record: ImageRecord,
    read_annotation: Callable[[], Annotation] | None,
    is_declared_good: bool,
    is_in_good_directory: bool,
) -> None:
    """Read the image and its labels into `record`, and set `is_usable`."""
    try:
        _read_image_properties(record)
        if read_annotation:
            record.labels, diagnostics = validate_labels(read_annotation(), record.path, record.size)
        elif is_declared_good or is_in_good_directory:
            diagnostics = []
            if not is_declared_good:
                message = "no labels; treated as a good part because of its directory name"
                record.diagnostics.append(Diagnostic("mended", "good-folder", record.path, message))
        else:
            record.add_warning(
                "no-label", "no labels, so it is skipped; if the part is good, pass its directory to --good"
            )
            return
    except InvalidFileError as error:
        record.diagnostics.append(error.diagnostic)
        return
    record.diagnostics += diagnostics
    if good_labels := [label for label in record.labels if is_good_name(label.name)]:
        record.labels = [label for label in record.labels if not is_good_name(label.name)]
        message = f"class {good_labels[0].name!r} is not a defect; its boxes are removed"
        record.diagnostics.append(good_labels[0].location.create_diagnostic("mended", "good-class", message))
    if is_declared_good and record.labels:
        message = "is in a --good directory, but has a defect label; move the image, or remove the label"
        record.diagnostics.append(Diagnostic("error", "not-good", record.path, message))
    elif any(diagnostic.severity == "error" for diagnostic in diagnostics):
        pass
    elif diagnostics and not record.labels and not good_labels:
        record.add_warning("no-box", "marked as defective but has no valid box, so it is skipped; label the defect")
    else:
        record.is_usable = True


def _read_image_properties(record: ImageRecord) -> None:
    pixels = read_dataset_image(record.path)
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InvalidFileError(f"unsupported dtype {pixels.dtype}", path=record.path, hint="save it with 8 or 16 bits")
    height, width = pixels.shape[:2]
    if min(width, height) < MIN_FRAME_SIZE:
        raise InvalidFileError(
            f"width and height must be at least {MIN_FRAME_SIZE} pixels, got {width}x{height}",
            path=record.path,
            hint="remove the image",
        )
    record.size = width, height
    gray, record.is_color = convert_channels(pixels, 1), _is_color(pixels)
    if pixels.dtype == np.uint16:
        required_bits = int(pixels.max()).bit_length()
        record.bit_depth = next(bit_depth for bit_depth in _UINT16_BIT_DEPTHS if bit_depth >= required_bits)
    record.digest = compute_pixel_digest(pixels if record.is_color else gray)
    record.fingerprint = compute_fingerprint(gray)


def _resolve_classes(
    declared_names: list[str], format: str, records: list[ImageRecord]
) -> tuple[list[str], list[Diagnostic]]:
    """Merge class names that differ only in case or encoding, under the declared or the most frequent spelling."""
    labels = [label for record in records for label in record.labels]
    label_counts = Counter(label.name for label in labels)
    if format == "YOLO" and not declared_names:
        declared_names = list(map(str, range(max(map(int, label_counts), default=-1) + 1)))
    canonical_names: dict[str, str] = {}
    for name in [*declared_names, *(name for name, _ in label_counts.most_common())]:
        canonical_names.setdefault(normalize_name(name), name)
    diagnostics = [
        label.location.create_diagnostic("mended", "spelling", f"class {label.name!r} read as {canonical_name!r}")
        for label in labels
        if (canonical_name := canonical_names[normalize_name(label.name)]) != label.name
    ]
    names = [canonical_names[key] for key in (canonical_names if declared_names else sorted(canonical_names))]
    return [name for name in names if not is_good_name(name)], diagnostics
