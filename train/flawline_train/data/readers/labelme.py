"""LabelMe: one JSON file per image, with shapes in pixels."""

import math
from pathlib import Path
from typing import Any

from flawline_train.data.file_index import FileIndex, read_json
from flawline_train.data.readers.base import (
    Annotation,
    Box,
    Label,
    LabelSource,
    Location,
    Reader,
    build_per_image_source,
    compute_bounding_box,
    parse_declared_size,
)
from flawline_train.data.validation.diagnostics import InvalidFileError


def find_labels(file_index: FileIndex, class_names: list[str]) -> LabelSource:
    return build_per_image_source("LabelMe", file_index, file_index.filter_by_suffix(".json"), _read_annotation)


def _read_annotation(path: Path) -> Annotation:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise InvalidFileError(
            'not a LabelMe file: the "shapes" list is missing', path=path, hint="export LabelMe, COCO, VOC or YOLO"
        )
    annotation = Annotation(path, parse_declared_size(document.get("imageWidth"), document.get("imageHeight")))
    for number, shape in enumerate(document["shapes"], 1):
        location = Location(path, item=f"shape {number}")
        try:
            annotation.labels.append(Label(str(shape["label"] or "").strip(), _parse_box(shape), location))
        except (KeyError, TypeError, ValueError):
            annotation.diagnostics.append(location.create_label_error('requires a "label", and "points" as x, y pairs'))
    return annotation


def _parse_box(shape: dict[str, Any]) -> Box:
    if shape.get("shape_type") != "circle":
        return compute_bounding_box(shape["points"])
    (x, y), perimeter_point = shape["points"]
    radius = math.dist((x, y), perimeter_point)
    return x - radius, y - radius, x + radius, y + radius


READER = Reader(find_labels, priority=1)
