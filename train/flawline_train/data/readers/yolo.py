"""YOLO: one text file per image, with one box or polygon per line, in normalized coordinates."""

import re
from functools import partial
from pathlib import Path

from flawline_train.data.file_index import SPLIT_ALIASES, FileIndex, read_text
from flawline_train.data.readers.base import (
    Annotation,
    Label,
    LabelSource,
    Location,
    Reader,
    build_per_image_source,
    compute_bounding_box,
)

MAX_UNNAMED_CLASSES = 1000

_NON_LABEL_FILE_PATTERN = re.compile(
    rf"(classes|class_names|labels|labelmap|readme.*|licen[cs]e|trainval|{'|'.join(SPLIT_ALIASES)})\.txt"
)
_LINE_FORMAT_HINT = "expected class x y width height, or class and polygon points"


def find_labels(file_index: FileIndex, class_names: list[str]) -> LabelSource:
    paths = file_index.filter_by_suffix(".txt")
    paths = [path for path in paths if not _NON_LABEL_FILE_PATTERN.fullmatch(path.name.lower())]
    source = build_per_image_source("YOLO", file_index, paths, partial(_read_annotation, class_names=class_names))
    source.classes = class_names
    return source


def _read_annotation(path: Path, class_names: list[str]) -> Annotation:
    """If `class_names` is empty, each class is named by its ID."""
    annotation = Annotation(path, is_normalized=True)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line := line.partition("#")[0].strip():
            location = Location(path, line_number)
            try:
                annotation.labels.append(_parse_line(line, class_names, location))
            except ValueError as error:
                annotation.diagnostics.append(location.create_label_error(str(error)))
    return annotation


def _parse_line(line: str, class_names: list[str], location: Location) -> Label:
    # A comma between digits is a decimal separator, unless the line has no other field separator.
    fields = re.split(r",?\s+|;\s*", line.rstrip(",;"))
    fields = [field.replace(",", ".") for field in fields] if len(fields) > 1 else fields[0].split(",")
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"{line[:60]!r} has a non-numeric field; {_LINE_FORMAT_HINT}") from None
    class_count = len(class_names) or MAX_UNNAMED_CLASSES
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise ValueError(f"unknown class {class_id:g}; use 0 to {class_count - 1}, or add its name to the class list")
    if len(values) < 4:
        raise ValueError(f"line has {len(fields)} fields; {_LINE_FORMAT_HINT}")
    if len(values) % 2 and not 0 <= values.pop() <= 1:  # model-generated labels end with a confidence score
        raise ValueError(f"odd number of coordinates; {_LINE_FORMAT_HINT}")
    if max(values) > 2:
        raise ValueError(f"coordinate {max(values):g} is not normalized; divide by the image width and height")
    class_name = class_names[int(class_id)] if class_names else str(int(class_id))
    if len(values) > 4:
        return Label(class_name, compute_bounding_box(values), location)
    x, y, width, height = values
    if min(values) < 0:
        raise ValueError(f"coordinate {min(values):g} is negative; box center and size must be between 0 and 1")
    return Label(class_name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), location)


READER = Reader(find_labels, priority=4)
