"""Types and helpers shared by all readers. Readers parse labels; they don't validate them against the images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from flawline.imaging.geometry import Size
from flawline_train.data.file_index import FileIndex, is_file_type_directory
from flawline_train.data.validation.diagnostics import Diagnostic, Severity

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Location:
    """The position of a label in its file: a line number, or in JSON an item such as `annotation 17`."""

    path: Path
    line: int | None = None
    item: str = ""

    def create_diagnostic(self, severity: Severity, category: str, message: str) -> Diagnostic:
        return Diagnostic(severity, category, self.path, f"{self.item}: {message}" if self.item else message, self.line)

    def create_label_error(self, message: str) -> Diagnostic:
        return self.create_diagnostic("error", "bad-label", message)

    def create_orphan_warning(self) -> Diagnostic:
        message = "does not match exactly one image; add the image, or rename the files"
        return self.create_diagnostic("warning", "orphan-label", message)


@dataclass(frozen=True)
class Label:
    name: str
    box: Box  # xyxy
    location: Location


@dataclass
class Annotation:
    """The labels of one image."""

    path: Path
    size: Size | None = None  # the image size that the label file declares, if any
    is_normalized: bool = False  # the boxes are fractions of the image size, not pixels
    labels: list[Label] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


@dataclass
class LabelSource:
    """A dataset's labels in one format. `annotations` maps each image to a function that loads its labels lazily."""

    format: str
    annotations: dict[Path, Callable[[], Annotation]]
    classes: list[str] = field(default_factory=list)  # if the format declares them
    splits: dict[Path, list[str]] = field(default_factory=dict)  # if the format lists the images of each split
    mask_paths: list[Path] = field(default_factory=list)  # image files that are labels
    diagnostics: list[Diagnostic] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    """A label format. A module of this package registers one by assigning it to `READER`."""

    find_labels: Callable[[FileIndex, list[str]], LabelSource]  # receives the files and the declared class names
    priority: int = 0  # of the formats that cover equally many images, the highest priority is selected


def compute_bounding_box(points: Sequence[float] | Sequence[Sequence[float]]) -> Box:
    """Return the xyxy box around `points`. Raise ValueError or TypeError if they are not x, y pairs."""
    pairs = np.array(points, float).reshape(-1, 2)
    (left, top), (right, bottom) = pairs.min(0).tolist(), pairs.max(0).tolist()
    return left, top, right, bottom


def parse_declared_size(width: object, height: object) -> Size | None:
    """Return None for a missing or zero size, which labeling tools write when the size is unknown."""
    try:
        size = round(float(str(width))), round(float(str(height)))
    except (ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def build_per_image_source(
    format: str, file_index: FileIndex, label_paths: Sequence[Path], read_annotation: Callable[[Path], Annotation]
) -> LabelSource:
    """Match `label_paths` to images, for a format that has one label file per image."""
    label_by_image = file_index.match_label_files({path: path.stem for path in label_paths})
    matched_paths = set(label_by_image.values())
    label_directories = {path.parent for path in matched_paths}
    orphan_paths = [
        path
        for path in label_paths
        if path not in matched_paths
        and (path.parent in label_directories or any(map(is_file_type_directory, path.parts[-3:-1])))
    ]
    return LabelSource(
        format,
        {image: partial(read_annotation, path) for image, path in label_by_image.items()},
        diagnostics=[Location(path).create_orphan_warning() for path in orphan_paths],
    )
