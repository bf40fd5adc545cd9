"""Thumbnails of labeled defects, for visual review of labels and detections."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flawline.common.sequences import interleave_sequences
from flawline.imaging.frames import convert_bit_depth, convert_channels
from flawline_train.data.dataset import Sample

Color = tuple[int, int, int]  # BGR
LABEL_COLOR: Color = (0, 176, 255)

_CELL_SIZE, _CAPTION_HEIGHT, _CELL_GAP = 192, 30, 4  # pixels
_MAX_COLUMNS, _MAX_ROWS = 8, 6
_BACKGROUND_LEVEL = 32
_CONTEXT_FACTOR = 2.5  # crop size, relative to the long edge of the focus box
_MIN_CROP_SIZE = 96


def draw_thumbnail(
    sample: Sample,
    bit_depth: int,
    focus_box: np.ndarray | None,
    overlays: Iterable[tuple[np.ndarray, Color]],
    output_size: int,
) -> np.ndarray:
    """Return a square 8-bit BGR crop around `focus_box` (None: the full image), with each (boxes, color) outlined."""
    image_size = np.array(sample.size)
    focus_box = np.array([0, 0, *image_size]) if focus_box is None else focus_box
    crop_size = np.minimum(
        image_size, int(max(_CONTEXT_FACTOR * (focus_box[2:] - focus_box[:2]).max(), _MIN_CROP_SIZE))
    )
    left, top = origin = ((focus_box[:2] + focus_box[2:] - crop_size) / 2).clip(0, image_size - crop_size).astype(int)
    crop = sample.read_pixels(bit_depth)[top : top + crop_size[1], left : left + crop_size[0]]
    scale = output_size / crop_size.max()
    width, height = scaled_size = np.maximum(crop_size * scale, 1).round().astype(int)
    crop = cv2.resize(crop, scaled_size.tolist(), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    crop = convert_channels(convert_bit_depth(crop, bit_depth, 8), 3)
    for boxes, color in overlays:
        outlines = (boxes - np.tile(origin, 2)) * scale + (-2, -2, 2, 2)  # the margin keeps the defect visible
        is_visible = (outlines[:, 2:] > 0).all(1) & (outlines[:, :2] < scaled_size).all(1)
        for x1, y1, x2, y2 in outlines[is_visible].clip(0, np.tile(scaled_size, 2)).round().astype(int).tolist():
            cv2.rectangle(crop, (x1, y1), (x2 - 1, y2 - 1), color)
    thumbnail = np.full((output_size, output_size, 3), _BACKGROUND_LEVEL, np.uint8)
    thumbnail[(output_size - height) // 2 :, (output_size - width) // 2 :][:height, :width] = crop
    return thumbnail


def draw_contact_sheet(samples: Sequence[Sample], classes: Sequence[str], bit_depth: int) -> np.ndarray:
    """Return an 8-bit BGR grid, balanced over the classes and the good parts, captioned with class and file name."""
    cells_by_class: list[list[tuple[int, Sample, np.ndarray | None]]] = [[] for _ in range(len(classes) + 1)]
    for index in np.random.default_rng(0).permutation(len(samples)):
        sample = samples[index]
        for class_id, box in (dict(zip(sample.class_ids, sample.boxes, strict=True)) or {len(classes): None}).items():
            cells_by_class[class_id].append((class_id, sample, box))
    cells = sorted(interleave_sequences(*cells_by_class)[: _MAX_COLUMNS * _MAX_ROWS], key=lambda cell: cell[0])
    width, height = _CELL_SIZE + _CELL_GAP, _CELL_SIZE + _CAPTION_HEIGHT + _CELL_GAP
    column_count, row_count = min(_MAX_COLUMNS, len(cells)), -(-len(cells) // _MAX_COLUMNS)
    sheet = Image.new(
        "RGB", (column_count * width + _CELL_GAP, row_count * height + _CELL_GAP), (_BACKGROUND_LEVEL,) * 3
    )
    font = ImageFont.load_default(12)
    for index, (class_id, sample, box) in enumerate(cells):
        cell = Image.new("RGB", (_CELL_SIZE, _CELL_SIZE + _CAPTION_HEIGHT), (_BACKGROUND_LEVEL,) * 3)
        cell.paste(Image.fromarray(draw_thumbnail(sample, bit_depth, box, [(sample.boxes, LABEL_COLOR)], _CELL_SIZE)))
        caption = f"{[*classes, 'good'][class_id]}\n{sample.path.name}"
        ImageDraw.Draw(cell).text((0, _CELL_SIZE + 1), caption, "white", font, spacing=2)
        sheet.paste(cell, (_CELL_GAP + index % _MAX_COLUMNS * width, _CELL_GAP + index // _MAX_COLUMNS * height))
    return np.asarray(sheet)
