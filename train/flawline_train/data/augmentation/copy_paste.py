"""Fuzzy-search defect synthesis (FSNB-YOLOv8, section 3.1): grow a defect's region, and blend it onto another part."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from flawline.imaging.frames import convert_channels
from flawline.imaging.geometry import compute_box_intersections, compute_box_ious
from flawline_train.data.augmentation.transforms import AugmentationConfig, flip_image
from flawline_train.data.labeled_image import LabeledImage

_CONTEXT_MARGIN = 8  # pixels of background cropped with a defect, used to match position and exposure
_SEARCH_RADIUS = 96  # pixels; limits region growing from a user's point
_GROWTH_TOLERANCE = 0.6  # maximum difference from the seed level, as a fraction of the seed-to-background contrast
_CANDIDATE_POSITION_COUNT = 8
_MAX_CONTEXT_ERROR = 0.3  # mean absolute difference in log brightness between source and target background
_GRID_SIZE = 12  # cells per axis on which the backgrounds are compared


class Defect(NamedTuple):
    patch: LabeledImage  # float32, with one box
    alpha: np.ndarray  # HxW, in 0..1
    edge_distances: np.ndarray  # from the patch to the source image's left, top, right and bottom edges
    mean_level: float  # of the source image


def grow_region(gray: np.ndarray, seed: tuple[int, int], background_level: float) -> np.ndarray:
    """Return a uint8 mask of the pixels of float32 `gray` that are connected to `seed` (x, y) and near its level."""
    tolerance = _GROWTH_TOLERANCE * abs(float(gray[seed[1], seed[0]]) - background_level)
    mask = np.zeros((gray.shape[0] + 2, gray.shape[1] + 2), np.uint8)
    flags = 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
    cv2.floodFill(gray, mask, seed, (0,), (tolerance,), (tolerance,), flags)
    return mask[1:-1, 1:-1]


def find_box_at_point(pixels: np.ndarray, x: int, y: int) -> np.ndarray | None:
    """Return the xyxy box of the defect at (`x`, `y`), or None if that point doesn't contrast with the background."""
    left, top = max(x - _SEARCH_RADIUS, 0), max(y - _SEARCH_RADIUS, 0)
    gray = _blur_to_gray(pixels[top : y + _SEARCH_RADIUS, left : x + _SEARCH_RADIUS])
    background_level = float(np.median(gray))
    region, contrast = grow_region(gray, (x - left, y - top), background_level), np.abs(gray - background_level)
    if contrast[y - top, x - left] <= 3 * np.median(contrast) or region.mean() > 0.5:
        return None
    return compute_mask_box(region) + np.array((left, top) * 2, np.float32)


def cut_defect(image: LabeledImage, box_index: int) -> Defect:
    box, image_size = image.boxes[box_index], np.array(image.pixels.shape[1::-1])
    start = (np.floor(box[:2]).astype(int) - _CONTEXT_MARGIN).clip(0)
    end = np.minimum(np.ceil(box[2:]).astype(int) + _CONTEXT_MARGIN, image_size)
    pixels = image.pixels[start[1] : end[1], start[0] : end[0]].astype(np.float32)
    box = box - np.tile(start, 2).astype(np.float32)
    alpha = cv2.blur(cv2.dilate(_segment_defect(pixels, box), np.ones((7, 7), np.uint8)).astype(np.float32), (5, 5))
    patch = LabeledImage(pixels, box[None], image.class_ids[box_index : box_index + 1])
    return Defect(patch, alpha, np.r_[start, image_size - end], _estimate_mean_level(image.pixels))


def paste_defect(
    defect: Defect, image: LabeledImage, full_scale: int, config: AugmentationConfig, rng: np.random.Generator
) -> LabeledImage | None:
    """Return a copy of `image` with `defect` blended in, or None if no free position matches the source background."""
    image_size = np.array(image.pixels.shape[1::-1])
    defect = _augment_defect(defect, image_size, config, rng)
    patch, alpha = defect.patch.pixels, defect.alpha
    height, width = alpha.shape
    cell_weights = _resize_to_grid(1 - alpha) + 1e-3
    source = _resize_to_grid(convert_channels(patch, 1) * (1 - alpha)) / cell_weights / defect.mean_level

    # A defect that touched an image edge, such as a chip or a crack, is pasted at an edge.
    max_position, edge_distances = image_size - (width, height), defect.edge_distances
    positions = rng.integers(max_position + 1, size=(_CANDIDATE_POSITION_COUNT, 2))
    positions = np.where(edge_distances[:2] == 0, 0, np.where(edge_distances[2:] == 0, max_position, positions))
    overlaps = compute_box_intersections(
        np.hstack([positions, positions + np.array((width, height))]), image.boxes
    ).any(1)
    mean_level, best_position, min_error = _estimate_mean_level(image.pixels), None, _MAX_CONTEXT_ERROR
    for x, y in np.unique(positions[~overlaps], axis=0):
        gray = convert_channels(image.pixels[y : y + height, x : x + width], 1)
        target = _resize_to_grid(gray * (1 - alpha)) / cell_weights / mean_level
        if (error := np.average(np.abs(np.log((target + 0.05) / (source + 0.05))), weights=cell_weights)) < min_error:
            best_position, min_error = (x, y), error
    if best_position is None:
        return None

    pixels = image.pixels.copy()
    window = pixels[best_position[1] : best_position[1] + height, best_position[0] : best_position[0] + width]
    weight = alpha.reshape(height, width, *[1] * (patch.ndim - 2))
    source_illumination, target_illumination = (
        cv2.GaussianBlur(_resize_to_grid(crop * (1 - weight)), (0, 0), 3) for crop in (patch, window)
    )
    gain = cv2.resize((target_illumination + 1e-3) / (source_illumination + 1e-3), (width, height))
    window[:] = np.rint(weight * patch * gain + (1 - weight) * window).clip(0, full_scale)
    return image.add_defect(pixels, defect.patch.boxes[0] + best_position * 2, defect.patch.class_ids[0])


def _augment_defect(
    defect: Defect, image_size: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> Defect:
    """Flip and scale `defect` randomly. One that spanned its source image on an axis spans `read_image_size` on it."""
    flip_x, flip_y = rng.random(2) < (config.flip_x, config.flip_y)
    patch, alpha = (
        flip_image(defect.patch._replace(pixels=array), flip_x, flip_y) for array in (defect.patch.pixels, defect.alpha)
    )
    edge_distances = np.where((flip_x, flip_y) * 2, np.roll(defect.edge_distances, 2), defect.edge_distances)
    source_size, scale = np.array(defect.alpha.shape[::-1]), math.exp(rng.uniform(-config.scale, config.scale))
    size = np.rint(source_size * scale * rng.uniform(0.8, 1.25, 2)).clip(1, image_size)
    size = np.where(edge_distances[:2] + edge_distances[2:] == 0, image_size, size).astype(int)
    boxes = patch.boxes * np.tile(size / source_size, 2)
    patch = LabeledImage(cv2.resize(patch.pixels, size.tolist()), boxes, patch.class_ids)
    return Defect(patch, cv2.resize(alpha.pixels, size.tolist()), edge_distances, defect.mean_level)


def _segment_defect(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return a mask grown from the highest-contrast pixel. A texture defect has no such region, so use all of `box`."""
    gray = _blur_to_gray(pixels)
    left, top, right, bottom = np.r_[np.floor(box[:2]), np.ceil(box[2:])].astype(int)
    box_mask = np.zeros(gray.shape, np.uint8)
    box_mask[top:bottom, left:right] = 1
    background_level = cv2.mean(gray, 1 - box_mask)[0]
    x, y = cv2.minMaxLoc(np.abs(gray - background_level), box_mask)[3]
    region = grow_region(gray, (x, y), background_level) & box_mask
    return region if compute_box_ious(compute_mask_box(region)[None], box[None]).item() >= 0.8 else box_mask


def _blur_to_gray(pixels: np.ndarray) -> np.ndarray:
    return cv2.blur(convert_channels(pixels, 1).astype(np.float32), (3, 3))


def compute_mask_box(mask: np.ndarray) -> np.ndarray:
    """Return the float32 xyxy box around the nonzero pixels of `mask`."""
    x, y, width, height = cv2.boundingRect(mask)
    return np.array((x, y, x + width, y + height), np.float32)


def _resize_to_grid(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)


def _estimate_mean_level(pixels: np.ndarray) -> float:
    step = max(1, len(pixels) // 32)
    return float(pixels[::step, ::step].mean()) + 1e-3
