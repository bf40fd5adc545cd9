"""Labeled images in memory: the input and output of augmentation and synthesis."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np

from flawline.imaging.frames import convert_channels
from flawline_train.data.dataset import Dataset, Sample

_CACHE_BYTES = 256 << 20


class LabeledImage(NamedTuple):
    pixels: np.ndarray  # grayscale HxW or BGR HxWx3
    boxes: np.ndarray  # (N, 4) float32 xyxy
    class_ids: np.ndarray  # (N,) int32

    def add_defect(self, pixels: np.ndarray, box: np.ndarray, class_id: int) -> Self:
        """Return a copy with new `pixels` and one more label."""
        class_ids = np.append(self.class_ids, np.int32(class_id))
        return type(self)(pixels, np.vstack([self.boxes, box], dtype="f4"), class_ids)


def read_labeled_image(sample: Sample, dataset: Dataset) -> LabeledImage:
    return LabeledImage(
        convert_channels(sample.read_pixels(dataset.bit_depth), dataset.channels), sample.boxes, sample.class_ids
    )


def create_cached_image_reader(dataset: Dataset) -> Callable[[Sample], LabeledImage]:
    """Return `read_labeled_image` with an LRU cache of at most `_CACHE_BYTES`. Callers must not modify the pixels."""
    max_pixel_count = max(sample.size[0] * sample.size[1] for sample in dataset.train)
    capacity = _CACHE_BYTES // (max_pixel_count * dataset.channels * (1 if dataset.bit_depth == 8 else 2))
    return lru_cache(capacity)(partial(read_labeled_image, dataset=dataset))
