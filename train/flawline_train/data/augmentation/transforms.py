"""Random transforms of labeled images. Output pixels are float32 in 0..1."""

from collections.abc import Callable
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from flawline.common.config import Settings
from flawline.imaging.geometry import PAD_LEVEL, Size, compute_box_areas
from flawline_train.data.labeled_image import LabeledImage

Probability = Annotated[float, Field(ge=0, le=1)]
LogRange = Annotated[float, Field(ge=0, le=2)]  # the natural logarithm of the maximum factor

_MAX_OVERSHOOT = 12  # pixels that a crop may extend past the image, because inference also sees edges next to padding
# A cropped box is kept if this fraction of its area, or this many pixels on both axes, is visible.
_MIN_VISIBLE_FRACTION, _MIN_VISIBLE_SIZE = 0.25, 24


class AugmentationConfig(Settings):
    """The `[augment]` table of a recipe."""

    mosaic: Probability = 0.7
    mixup: Probability = 0.0
    copy_paste: Probability = 0.0  # of pasting an additional defect onto a defective part
    synthesis: Probability = 0.5  # of pasting a defect onto a good part
    flip_x: Probability = 0.5
    flip_y: Probability = 0.5
    scale: LogRange = 0.3
    stretch: LogRange = 0.15
    exposure: LogRange = 0.35


def sample_random_crop(
    image: LabeledImage, size: Size, scale: float, full_scale: int, config: AugmentationConfig, rng: np.random.Generator
) -> LabeledImage:
    """Scale `image` by about `scale`, and return a random crop of `size` that includes one of its defects, if any."""
    axis_scales = scale * np.exp(
        rng.uniform(-config.scale, config.scale) + rng.uniform(-config.stretch, config.stretch) * np.r_[1, -1] / 2
    )
    scaled_size, crop_size = np.array(image.pixels.shape[1::-1]) * axis_scales, np.array(size)
    boxes = image.boxes * np.tile(axis_scales, 2)
    min_shift = np.minimum(crop_size - scaled_size - _MAX_OVERSHOOT, 0)
    max_shift = np.maximum(crop_size - scaled_size, _MAX_OVERSHOOT)
    if len(boxes):
        focus_box = boxes[rng.integers(len(boxes))]
        min_shift, max_shift = np.sort([-focus_box[:2], crop_size - focus_box[2:]], 0).clip(min_shift, max_shift)
    shift = rng.uniform(min_shift, max_shift)

    # Warp only the area that the image covers, so that exposure jitter doesn't change the padding.
    start, end = (np.rint(corner).clip(0, crop_size).astype(int) for corner in (shift, shift + scaled_size))
    pixels = np.full((size[1], size[0], *image.pixels.shape[2:]), PAD_LEVEL, np.float32)
    if (end > start).all():
        matrix = np.column_stack([np.diag(axis_scales), shift - start + (axis_scales - 1) / 2])
        content = cv2.warpAffine(image.pixels, matrix, (end - start).tolist(), borderMode=cv2.BORDER_REPLICATE)
        pixels[start[1] : end[1], start[0] : end[0]] = jitter_exposure(
            content.astype(np.float32) / full_scale, config.exposure, rng
        )

    clipped_boxes = (boxes + np.tile(shift, 2)).clip(0, size * 2).astype(np.float32)
    is_large = (clipped_boxes[:, 2:] - clipped_boxes[:, :2]).min(1) >= _MIN_VISIBLE_SIZE
    keep_mask = is_large | (compute_box_areas(clipped_boxes) > _MIN_VISIBLE_FRACTION * compute_box_areas(boxes))
    crop = LabeledImage(pixels, clipped_boxes[keep_mask], image.class_ids[keep_mask])
    return flip_image(crop, rng.random() < config.flip_x, rng.random() < config.flip_y)


def flip_image(image: LabeledImage, flip_x: bool, flip_y: bool) -> LabeledImage:
    pixels, boxes = image.pixels, image.boxes.copy()
    if flip_x:
        pixels, boxes[:, 0::2] = pixels[:, ::-1], pixels.shape[1] - boxes[:, 2::-2]
    if flip_y:
        pixels, boxes[:, 1::2] = pixels[::-1], pixels.shape[0] - boxes[:, 3::-2]
    return LabeledImage(pixels, boxes, image.class_ids)


def jitter_exposure(pixels: np.ndarray, log_range: float, rng: np.random.Generator) -> np.ndarray:
    """Scale the contrast about the mean, then apply a random illumination gradient."""
    contrast, gain = np.exp(rng.uniform(-log_range, log_range, 2) * (0.5, 1)).tolist()
    corner_gains = gain * np.exp(rng.uniform(-log_range, log_range, (2, 2, *pixels.shape[2:])) / pixels.ndim**2 * 2)
    illumination = cv2.resize(corner_gains.astype(np.float32), pixels.shape[1::-1])
    return ((pixels * contrast + float(pixels[::4].mean()) * (1 - contrast)) * illumination).clip(0, 1)


def build_mosaic(size: Size, sample_tile: Callable[[Size], LabeledImage], rng: np.random.Generator) -> LabeledImage:
    """Fill `size` with four tiles from `sample_tile`: two rows or two columns, each divided at a random offset."""
    axis = int(rng.integers(2))

    def fill_halves(region_size: Size, axis: int, fill_half: Callable[[Size], LabeledImage]) -> LabeledImage:
        offset = round(region_size[axis] * rng.uniform(0.3, 0.7))
        leading, trailing = (
            fill_half((region_size[0], length) if axis else (length, region_size[1]))
            for length in (offset, region_size[axis] - offset)
        )
        boxes = np.concatenate([leading.boxes, trailing.boxes + np.float32(offset) * (np.arange(4) % 2 == axis)])
        pixels = np.concatenate([leading.pixels, trailing.pixels], 1 - axis)
        return LabeledImage(pixels, boxes, np.concatenate([leading.class_ids, trailing.class_ids]))

    return fill_halves(size, axis, lambda strip_size: fill_halves(strip_size, 1 - axis, sample_tile))


def apply_mixup(image: LabeledImage, overlay: LabeledImage, rng: np.random.Generator) -> LabeledImage:
    """Blend two images of equal size, and keep the labels of both."""
    weight = rng.uniform(0.4, 0.6)
    pixels = image.pixels * weight + overlay.pixels * (1 - weight)
    return LabeledImage(
        pixels, np.concatenate([image.boxes, overlay.boxes]), np.concatenate([image.class_ids, overlay.class_ids])
    )
