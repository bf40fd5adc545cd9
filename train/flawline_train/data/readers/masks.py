"""Segmentation masks, which are zero where there is no defect. Each connected component becomes a box.

This module defines no `READER`: `open_label_source` calls it first, to hide the masks from the other readers.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from flawline_train.data.file_index import SPLIT_ALIASES, FileIndex, is_good_name, read_dataset_image
from flawline_train.data.readers.base import Annotation, Label, LabelSource, Location
from flawline_train.data.readers.label_map import IGNORE_INDEX, LabelMap
from flawline_train.data.validation.diagnostics import InvalidFileError

_MIN_WIDTH, _MIN_LENGTH = 3, 8  # pixels; a component below both is annotation noise

_MASK_DIRECTORY_PATTERN = re.compile(r"masks?|gt|ground_?truth|labels?|ann(otations?|s)?|segmentationclass")
_MASK_SUFFIX_PATTERN = re.compile(r"(?i)[_.-](mask|label|gt|seg)$")
_MAX_GRAY_LEVELS = 12  # a mask with more is anti-aliased or compressed
_MAX_COLORS = 255
_SOFT_EDGE_KERNEL = np.ones((9, 9), np.uint8)


def find_labels(file_index: FileIndex, class_names: list[str]) -> LabelSource:
    mask_paths = _find_mask_paths(file_index)
    image_index = file_index.exclude_files(mask_paths)
    stems_by_directory: dict[str, dict[Path, str]] = defaultdict(dict)
    for mask in mask_paths:
        stems_by_directory[_get_directory_name(file_index, mask)][mask] = _MASK_SUFFIX_PATTERN.sub("", mask.stem)
    # Directories whose names differ only in digits are batches or parts, not classes.
    directory_names = {re.sub(r"\d", "", _get_directory_name(file_index, image)) for image in file_index.images}
    masks_by_image: dict[Path, dict[Path, str]] = defaultdict(dict)
    for name, stems in stems_by_directory.items():
        for image, mask in image_index.match_label_files(stems).items():
            masks_by_image[image][mask] = name if len(directory_names) > 1 and not is_good_name(name) else ""
    matched_paths = {mask for masks in masks_by_image.values() for mask in masks}
    label_map = LabelMap(list(matched_paths), class_names)
    return LabelSource(
        "masks",
        {
            image: partial(
                _read_annotation, masks, label_map, _get_directory_name(file_index, image) in set(masks.values()) - {""}
            )
            for image, masks in masks_by_image.items()
        },
        mask_paths=list(matched_paths),
        diagnostics=[Location(mask).create_orphan_warning() for mask in mask_paths if mask not in matched_paths],
    )


def _read_annotation(class_by_mask: dict[Path, str], label_map: LabelMap, is_in_defect_directory: bool) -> Annotation:
    """Read one image's masks. A mask's class in `class_by_mask` is "" if its pixel values encode the classes."""
    annotation = Annotation(next(iter(class_by_mask)))
    for path, class_name in class_by_mask.items():
        pixels = read_dataset_image(path)
        if annotation.size not in (None, size := (pixels.shape[1], pixels.shape[0])):
            raise InvalidFileError(
                f"size {size[0]}x{size[1]} differs from that of {annotation.path}",
                path=path,
                hint="save both masks at the size of their image",
            )
        annotation.size, location = size, Location(path)
        left, top, pixels = _crop_to_foreground(pixels)
        has_class_indices = not class_name and (pixels.ndim == 2 or not label_map.index_by_color)
        if has_class_indices and 0 < pixels[pixels != IGNORE_INDEX].max(initial=0) <= len(label_map.class_names):
            pixels = np.where(pixels == IGNORE_INDEX, 0, pixels)
        for value, binary_mask in _extract_binary_masks(path, pixels, label_map):
            boxes = cv2.connectedComponentsWithStats(binary_mask.view(np.uint8))[2][1:, :4]  # xywh
            boxes[:, :2] += (left, top)
            keep_mask = (boxes[:, 2:].min(1) >= _MIN_WIDTH) | (boxes[:, 2:].max(1) >= _MIN_LENGTH)
            for x, y, width, height in boxes[keep_mask].tolist():
                box = x, y, x + width, y + height
                annotation.labels.append(Label(class_name or label_map.get_class_name(value), box, location))
            if not keep_mask.all():
                message = f"ignored {(~keep_mask).sum()} component(s) smaller than {_MIN_WIDTH}x{_MIN_LENGTH} px"
                annotation.diagnostics.append(location.create_diagnostic("mended", "speck", message))
    if is_in_defect_directory and not annotation.labels and not annotation.diagnostics:
        message = "empty mask in the directory of a defect class"
        annotation.diagnostics.append(Location(annotation.path).create_diagnostic("mended", "empty-mask", message))
    return annotation


def _crop_to_foreground(pixels: np.ndarray) -> tuple[int, int, np.ndarray]:
    """Return (left, top, crop) of the nonzero area, to avoid searching the background, which is most of a mask."""
    x, top, width, height = cv2.boundingRect((pixels > 0).reshape(len(pixels), -1).view(np.uint8))
    channels = pixels[0, 0].size
    return x // channels, top, pixels[top : top + height, x // channels : -(-(x + width) // channels)]


def _find_mask_paths(file_index: FileIndex) -> list[Path]:
    """Identify masks by directory name, by stem suffix, or as a PNG with the same stem as a JPEG or BMP next to it."""
    non_png_stems = {image.with_suffix("") for image in file_index.images if image.suffix.lower() != ".png"}
    return [
        image
        for image in file_index.images
        if any(_MASK_DIRECTORY_PATTERN.fullmatch(name.lower()) for name in image.parts[len(file_index.root.parts) : -1])
        or _MASK_SUFFIX_PATTERN.search(image.stem)
        or (image.suffix.lower() == ".png" and image.with_suffix("") in non_png_stems)
    ]


def _get_directory_name(file_index: FileIndex, path: Path) -> str:
    names = [name for name in file_index.get_directory_names(path) if name.lower() not in SPLIT_ALIASES]
    return names[-1].removeprefix("MT_") if names else ""


def _extract_binary_masks(
    path: Path, pixels: np.ndarray, label_map: LabelMap
) -> Iterator[tuple[int | str, np.ndarray]]:
    """Yield (value, boolean mask) for each gray level or color. A soft-edged mask is thresholded at half scale."""
    if not pixels.any():
        return
    if pixels.ndim == 3 and label_map.index_by_color:
        colors = _pack_colors(pixels)
        indices = {color: label_map.index_by_color.get(color) for color in np.unique(colors[colors > 0]).tolist()}
        if None not in indices.values():
            class_indices = {color: index for color, index in indices.items() if index and index != IGNORE_INDEX}
            class_indices = class_indices or {color: 1 for color, index in indices.items() if index}
            yield from ((index, colors == color) for color, index in class_indices.items())
            return
    levels = pixels if pixels.ndim == 2 else pixels.max(2)
    values = np.unique(levels[levels > 0]).tolist()
    threshold = 1 << (15 if values[-1] > 255 else 7)
    foreground = levels >= threshold
    if values[0] < threshold <= values[-1] and (
        len(values) > _MAX_GRAY_LEVELS or cv2.dilate(foreground.view(np.uint8), _SOFT_EDGE_KERNEL)[levels > 0].all()
    ):
        yield 1, foreground
    elif pixels.ndim == 2 or (pixels == levels[..., None]).all():
        yield from ((1 if value == 2 * threshold - 1 else value, levels == value) for value in values)
    else:
        colors = _pack_colors(pixels)
        if len(unique_colors := np.unique(colors[colors > 0]).tolist()) > _MAX_COLORS:
            raise InvalidFileError(
                f"mask has {len(unique_colors)} colors, more than the limit of {_MAX_COLORS}",
                path=path,
                hint="save masks as PNG, without anti-aliasing",
            )
        yield from ((f"#{color:06x}", colors == color) for color in unique_colors)


def _pack_colors(pixels: np.ndarray) -> np.ndarray:
    blue, green, red = pixels.transpose(2, 0, 1).astype(np.int32)
    return red << 16 | green << 8 | blue
