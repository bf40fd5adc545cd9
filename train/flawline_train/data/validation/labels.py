"""Validating labels against their image. Unambiguous mistakes are repaired; the others are errors."""

import math
from dataclasses import replace
from pathlib import Path

from PIL import Image

from flawline.imaging.geometry import Size
from flawline_train.data.file_index import normalize_name
from flawline_train.data.readers.base import Annotation, Box, Label, Location, compute_bounding_box
from flawline_train.data.validation.diagnostics import Diagnostic

_CLIP_TOLERANCE = 0.02  # pixels by which a box may exceed the image without a diagnostic
_ORIENTATION_TAG = 0x0112


def validate_labels(annotation: Annotation, image: Path, size: Size) -> tuple[list[Label], list[Diagnostic]]:
    """Return the labels, clipped and deduplicated, in pixels of the EXIF-rotated image, and their diagnostics."""
    labels, diagnostics = annotation.labels, list(annotation.diagnostics)
    if annotation.is_normalized:
        labels = [replace(label, box=_denormalize_box(label.box, size)) for label in labels]
    elif labels and all(coordinate <= 1 for label in labels for coordinate in label.box):
        message = "coordinates are normalized, expected pixels; multiply by the image width and height"
        return [], [labels[0].location.create_label_error(message)]
    elif labels and (declared_size := annotation.size) and declared_size != size:
        location = Location(annotation.path)
        if declared_size != size[::-1] or (orientation := _read_orientation(image)) not in (5, 6, 7, 8):
            message = (
                f"declares an image size of {declared_size[0]}x{declared_size[1]}, but {image.name} is "
                f"{size[0]}x{size[1]}; export the labels and images together"
            )
            return [], [location.create_diagnostic("error", "wrong-size", message)]
        labels = [replace(label, box=_rotate_box(label.box, orientation, size)) for label in labels]
        message = f"boxes ignore the EXIF orientation of {image.name}; rotated"
        diagnostics.append(location.create_diagnostic("mended", "turned", message))
    unique_labels: dict[tuple[object, ...], Label] = {}
    for label in labels:
        if box := _validate_box(label, size, diagnostics):
            key = (normalize_name(label.name), *(round(coordinate, 1) for coordinate in box))
            if key in unique_labels:
                diagnostics.append(
                    label.location.create_diagnostic("mended", "duplicate-box", "duplicate box; removed")
                )
            unique_labels.setdefault(key, replace(label, box=box))
    return list(unique_labels.values()), diagnostics


def _denormalize_box(box: Box, size: Size) -> Box:
    return box[0] * size[0], box[1] * size[1], box[2] * size[0], box[3] * size[1]


def _read_orientation(image: Path) -> int:
    with Image.open(image) as header:
        return header.getexif().get(_ORIENTATION_TAG, 1)


def _rotate_box(box: Box, orientation: int, rotated_size: Size) -> Box:
    """Apply EXIF `orientation` 5 to 8: swap the axes, then mirror one, both or neither."""
    return compute_bounding_box(
        [
            (rotated_size[0] - y if orientation in (6, 7) else y, rotated_size[1] - x if orientation in (7, 8) else x)
            for x, y in (box[:2], box[2:])
        ]
    )


def _validate_box(label: Label, size: Size, diagnostics: list[Diagnostic]) -> Box | None:
    """Return the repaired box, or None if it is unusable. Report repairs and errors in `diagnostics`."""
    location, (x1, y1, x2, y2) = label.location, label.box
    if not label.name or not all(map(math.isfinite, label.box)):
        diagnostics.append(location.create_label_error("label requires a class name and finite box coordinates"))
        return None
    if x1 == x2 and y1 == y2:
        diagnostics.append(location.create_diagnostic("warning", "empty-box", "box has zero width and height; ignored"))
        return None
    intervals = [(*sorted(endpoints), limit) for endpoints, limit in zip([(x1, x2), (y1, y2)], size, strict=True)]
    excess = max(max(-low, high - limit) for low, high, limit in intervals)
    if any(not -1 <= (low + high) / 2 <= limit + 1 for low, high, limit in intervals):
        diagnostics.append(
            location.create_label_error(f"box center is outside the {size[0]}x{size[1]} image; correct the box")
        )
        return None
    if x1 > x2 or y1 > y2:
        diagnostics.append(location.create_diagnostic("mended", "swapped-corners", "box corners swapped; reordered"))
    if excess > _CLIP_TOLERANCE:
        diagnostics.append(
            location.create_diagnostic("mended", "clipped", f"box exceeds the image bounds by {excess:.2f} px; clipped")
        )
    if x1 == x2 or y1 == y2:
        diagnostics.append(location.create_diagnostic("mended", "thin-box", "zero box width or height; set to 1 px"))
    (left, right), (top, bottom) = (_clip_interval(*interval) for interval in intervals)
    return left, top, right, bottom


def _clip_interval(low: float, high: float, limit: float) -> tuple[float, float]:
    """Clip to [0, `limit`]. An empty result is extended to 1 pixel."""
    low, high = max(low, 0), min(high, limit)
    return (low, high) if high > low else (min(low, limit - 1), min(low, limit - 1) + 1)
