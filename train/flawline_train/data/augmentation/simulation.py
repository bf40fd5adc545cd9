"""Simulated parts: brushed plates on a dark belt, with scratches, pits and stains."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from flawline.common.progress import track_progress
from flawline.imaging.geometry import compute_box_intersections
from flawline_train.data.augmentation.copy_paste import compute_mask_box
from flawline_train.data.labeled_image import LabeledImage
from flawline_train.data.yolo_writer import create_yolo_directory, write_yolo_image

_IMAGE_SIZE = 128
_IMAGE_SHAPE = (_IMAGE_SIZE, _IMAGE_SIZE)
_VALIDATION_FRACTION = 0.2


def _draw_scratch(mask: np.ndarray, center: np.ndarray, rng: np.random.Generator) -> float:
    offset = rng.integers(8, 18, 2) * (1, rng.choice([-1, 1]))
    cv2.line(mask, (center - offset).tolist(), (center + offset).tolist(), (255,), 2)
    return 1.6


def _draw_pit(mask: np.ndarray, center: np.ndarray, rng: np.random.Generator) -> float:
    cv2.circle(mask, center.tolist(), int(rng.integers(4, 8)), (255,), -1)
    return 0.25


def _draw_stain(mask: np.ndarray, center: np.ndarray, rng: np.random.Generator) -> float:
    cv2.ellipse(mask, center.tolist(), rng.integers(11, 19, 2).tolist(), rng.uniform(0, 180), 0, 360, (255,), -1)
    return 0.65


# Each function draws its shape into `mask`, and returns the brightness gain inside that shape.
_DRAW_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], float]] = {
    "scratch": _draw_scratch,
    "pit": _draw_pit,
    "stain": _draw_stain,
}
CLASSES = list(_DRAW_FUNCTIONS)


def simulate_part(rng: np.random.Generator, max_defects: int) -> LabeledImage:
    """Return an 8-bit grayscale image with 1 to `max_defects` defects, or a good part if `max_defects` is 0."""
    grain = cv2.resize(rng.normal(1, 0.04, (_IMAGE_SIZE // 16, _IMAGE_SIZE)), _IMAGE_SHAPE)
    plate = grain * cv2.resize(rng.uniform(0.9, 1.1, (2, 2)), _IMAGE_SHAPE) * rng.uniform(100, 150)
    left, top, right, bottom = rng.integers(3, 10, 4)
    image = LabeledImage(np.full(_IMAGE_SHAPE, 25.0), np.empty((0, 4), np.float32), np.empty(0, np.int32))
    image.pixels[top:-bottom, left:-right] = plate[top:-bottom, left:-right]
    for class_id in rng.integers(len(CLASSES), size=max_defects):
        mask = np.zeros(_IMAGE_SHAPE, np.uint8)
        gain = _DRAW_FUNCTIONS[CLASSES[class_id]](mask, rng.integers(30, _IMAGE_SIZE - 30, 2), rng)
        box = compute_mask_box(mask)
        if not compute_box_intersections(box[None], image.boxes).any():
            pixels = image.pixels * (1 + (gain - 1) * cv2.GaussianBlur(mask, (3, 3), 0) / 255)
            image = image.add_defect(pixels, box, class_id)
    return image._replace(pixels=(image.pixels + rng.normal(0, 2, _IMAGE_SHAPE)).clip(0, 255).astype(np.uint8))


def write_simulated_dataset(output_directory: Path, part_count: int, seed: int = 0) -> None:
    """Write a YOLO dataset of `part_count` simulated parts, two thirds of them defective."""
    rng = np.random.default_rng(seed)
    create_yolo_directory(output_directory, CLASSES)
    for index in track_progress(range(part_count), "Simulating"):
        split = "val" if index < part_count * _VALIDATION_FRACTION else "train"
        write_yolo_image(output_directory, split, f"part-{index:05}", simulate_part(rng, index % 3))
