"""A labeled dataset, independent of its label format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from flawline.images import read_image
from flawline.imaging.frames import convert_bit_depth
from flawline.imaging.geometry import SIZE_STEP, Size
from flawline.manifest import compute_full_scale

MAX_DEFAULT_INPUT_SIZE = 640  # pixels


@dataclass(frozen=True, eq=False)
class Sample:
    """One image file and its labels. A sample without boxes is a good part."""

    path: Path
    size: Size  # after EXIF rotation
    boxes: np.ndarray  # (N, 4) float32 xyxy, in pixels
    class_ids: np.ndarray  # (N,) int32
    part: str = ""  # ID shared by all images of one physical part
    digest: bytes = b""  # SHA-256 of the pixels

    def read_pixels(self, bit_depth: int) -> np.ndarray:
        """Return grayscale or BGR pixels. An 8-bit file is rescaled to `bit_depth`; a 16-bit file is not."""
        pixels = read_image(self.path)
        return convert_bit_depth(pixels, 8, bit_depth) if pixels.dtype == np.uint8 else pixels


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    channels: Literal[1, 3]
    bit_depth: int
    bit_depth_guessed: bool = False

    @property
    def full_scale(self) -> int:
        return compute_full_scale(self.bit_depth)


def partition_samples(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the defective samples and the good samples, each in their original order."""
    return [sample for sample in samples if len(sample.boxes)], [sample for sample in samples if not len(sample.boxes)]


def compute_default_input_size(samples: Sequence[Sample]) -> Size:
    """Return the default input (width, height): the median long edge, in an aspect ratio that fits 95% of `samples`.

    The input is not square by default, because padding costs as much compute as image content.
    """
    sizes = np.array([sample.size for sample in samples])
    long_edges = sizes.max(1, keepdims=True)
    step_count = math.ceil(min(MAX_DEFAULT_INPUT_SIZE, np.median(long_edges)) / SIZE_STEP)
    width, height = np.ceil(np.quantile(sizes * step_count / long_edges, 0.95, axis=0)).clip(2).astype(int) * SIZE_STEP
    return int(width), int(height)
