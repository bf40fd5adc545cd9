"""Offline synthesis: a copy of a dataset, with synthetic defective parts added to its training split."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from flawline.errors import DataError
from flawline.images import read_image_size
from flawline_train.data.augmentation.copy_paste import cut_defect, find_box_at_point, paste_defect
from flawline_train.data.augmentation.transforms import AugmentationConfig
from flawline_train.data.csv_files import read_csv_rows
from flawline_train.data.dataset import Dataset, Sample
from flawline_train.data.file_index import make_absolute
from flawline_train.data.labeled_image import LabeledImage, create_cached_image_reader, read_labeled_image
from flawline_train.data.validation.diagnostics import InvalidFileError

_MAX_CONSECUTIVE_FAILURES = 200


def read_point_samples(path: Path, root: Path, dataset: Dataset) -> tuple[list[Sample], list[str]]:
    """Return one sample per path,x,y,class row of the CSV file `path`, and `dataset.classes` plus any new classes."""
    classes = list(dataset.classes)
    samples: list[Sample] = []
    val_paths = {sample.path.resolve() for sample in dataset.val}
    for line, cells in read_csv_rows(path):
        if not samples and [cell.lower() for cell in cells[1:3]] == ["x", "y"]:
            continue
        try:
            name, class_name = cells[0].replace("\\", "/"), cells[3]
            x, y = (int(float(cell.replace(",", "."))) for cell in cells[1:3])
        except (ValueError, IndexError, OverflowError):
            raise InvalidFileError("expected path,x,y,class, with x and y in pixels", path=path, line=line) from None
        image_path = make_absolute(root / name)
        if image_path.resolve() in val_paths:
            raise InvalidFileError(
                f"{name} is in the validation split", path=path, line=line, hint="list training images only"
            )
        width, height = size = read_image_size(image_path)
        if not (class_name and 0 <= x < width and 0 <= y < height):
            raise InvalidFileError(
                f"expected a class and a point within {name} ({width}x{height}), got {class_name!r} at {x},{y}",
                path=path,
                line=line,
            )
        if class_name not in classes:
            classes.append(class_name)
        sample = Sample(image_path, size, np.empty((0, 4), np.float32), np.array([classes.index(class_name)], np.int32))
        if (box := find_box_at_point(sample.read_pixels(dataset.bit_depth), x, y)) is None:
            raise InvalidFileError(
                f"no contrasting region at {x},{y}",
                path=path,
                line=line,
                hint="specify the defect's darkest or brightest pixel",
            )
        samples.append(replace(sample, boxes=box[None]))
    if not samples:
        raise InvalidFileError("contains no points", path=path, hint="add rows of path,x,y,class")
    return samples, classes


def synthesize_images(dataset: Dataset, source_samples: list[Sample], seed: int) -> Iterator[LabeledImage]:
    """Yield good training images indefinitely, each with one defect pasted from `source_samples`."""
    source_paths = {sample.path for sample in source_samples}
    good_samples = [sample for sample in dataset.train if not len(sample.boxes) and sample.path not in source_paths]
    if not good_samples:
        raise DataError("the training split has no good part to paste defects onto", hint="add some with --good DIR")
    rng, read_sample, failure_count = np.random.default_rng(seed), create_cached_image_reader(dataset), 0
    while failure_count < _MAX_CONSECUTIVE_FAILURES:
        source, target = (
            read_sample(samples[rng.integers(len(samples))]) for samples in (source_samples, good_samples)
        )
        defect = cut_defect(source, int(rng.integers(len(source.boxes))))
        image = paste_defect(defect, target, dataset.full_scale, AugmentationConfig(), rng)
        failure_count = 0 if image else failure_count + 1
        if image:
            yield image
    raise DataError(
        f"no position on the good parts matched a defect's background in {failure_count} consecutive attempts",
        hint="add good parts of the same product",
    )


def read_real_images(dataset: Dataset) -> Iterator[tuple[str, str, LabeledImage]]:
    """Yield (split, unique file stem, labeled image) for each sample of `dataset`."""
    for split, samples in (("train", dataset.train), ("val", dataset.val)):
        for index, sample in enumerate(samples):
            yield split, f"{sample.path.stem}-{split}{index}", read_labeled_image(sample, dataset)
