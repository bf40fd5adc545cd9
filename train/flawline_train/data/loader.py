"""Loading a `Dataset` from a directory of images and labels."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flawline_train.data.dataset import Dataset
from flawline_train.data.splits import check_leakage, scan_and_split_dataset
from flawline_train.data.validation.diagnostics import Diagnostic, InvalidFileError
from flawline_train.data.validation.scan import DatasetScan


def load_dataset(
    data: Path,
    split: Path | None = None,
    good: Sequence[Path] = (),
    parts: Path | None = None,
    bit_depth: int | None = None,
) -> Dataset:
    """Load the training and validation splits, and report skipped images and repaired labels on standard error.

    Args:
        data: The directory that contains the images and labels, or a data.yaml.
        split: A CSV file with rows of path,split. The default is the dataset's own split, or else a generated one.
        good: Directories of additional good parts.
        parts: A CSV file with rows of path,part. Images without a part ID are grouped by texture.
        bit_depth: The camera's bit depth. The default is inferred from the maximum pixel value.

    Raises:
        ConfigError: `bit_depth` is not 8, 10, 12, 14 or 16.
        DataError: The dataset can't be used for training.
    """
    scan = scan_and_split_dataset(data, split, good, parts, bit_depth)
    report_diagnostics(collect_training_diagnostics(scan))
    train, val = (scan.build_samples(scan.get_usable_records(split_name)) for split_name in ("train", "val"))
    return Dataset(scan.classes, train, val, scan.channels, scan.bit_depth, scan.bit_depth_guessed)


def collect_training_diagnostics(scan: DatasetScan) -> list[Diagnostic]:
    """Return the diagnostics that affect training, which never reads the test split."""
    diagnostics = scan.get_diagnostics("train", "val", "unlisted")
    return diagnostics + _check_split_sizes(scan) + _check_bit_depths(scan) + check_leakage(scan)


def _check_bit_depths(scan: DatasetScan) -> list[Diagnostic]:
    if (bit_depth := scan.bit_depth) == 8:
        return []
    diagnostics = [
        Diagnostic("mended", "bit-depth", record.path, f"8-bit image; rescaled to the dataset's {bit_depth} bits")
        for record in scan.get_usable_records()
        if record.bit_depth == 8
    ]
    if scan.bit_depth_guessed:
        brightest_record = max(scan.get_usable_records(), key=lambda record: record.bit_depth)
        message = (
            f"pixel values require {bit_depth} bits, so the dataset's bit depth is inferred as {bit_depth}, and frames "
            "of any other bit depth will raise an error; specify the camera's bit depth with --bit-depth"
        )
        diagnostics.append(Diagnostic("warning", "undeclared-depth", brightest_record.path, message))
    return diagnostics


def _check_split_sizes(scan: DatasetScan) -> list[Diagnostic]:
    if not any(record.labels for record in scan.get_usable_records("train")):
        message = "the training split has no labeled defect; add labels, or change the split"
    elif not scan.get_usable_records("val"):
        message = "too few distinct parts for a validation split; add images, or specify --parts or --split"
    else:
        return []
    return [Diagnostic("error", "too-few", scan.root, message)]


def report_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    """Raise the first error. If there is none, print the first diagnostic of each `kind` to standard error."""
    if errors := [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]:
        suffix = f" (`flawline data check` lists all {len(errors)} errors)" if len(errors) > 1 else ""
        raise InvalidFileError(errors[0].message + suffix, path=errors[0].path, line=errors[0].line)
    counts = Counter(diagnostic.kind for diagnostic in diagnostics)
    for diagnostic in diagnostics:
        if count := counts.pop(diagnostic.kind, 0):
            suffix = f" (and {count - 1} more; see `flawline data check`)" if count > 1 else ""
            print(f"{diagnostic.severity}: {diagnostic}{suffix}", file=sys.stderr)
