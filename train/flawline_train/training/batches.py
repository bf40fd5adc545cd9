"""The stream of augmented batches. Each depends only on the seed, step and process index, so a run can resume."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flawline.errors import DataError
from flawline.imaging.frames import convert_to_network_input
from flawline.imaging.geometry import SIZE_STEP, Letterbox, Size
from flawline_train.data.augmentation.copy_paste import cut_defect, paste_defect
from flawline_train.data.augmentation.transforms import (
    AugmentationConfig,
    apply_mixup,
    build_mosaic,
    sample_random_crop,
)
from flawline_train.data.dataset import Dataset, Sample, partition_samples
from flawline_train.data.labeled_image import LabeledImage, create_cached_image_reader
from flawline_train.losses.assign import Targets
from flawline_train.training.recipe import Recipe

_MIN_CROP_SIZE = 192


class Batch(NamedTuple):
    images: Tensor
    targets: Targets


def compute_input_scale(sample: Sample, recipe: Recipe) -> float:
    """Return the number of network input pixels per frame pixel."""
    return recipe.tile_scale or Letterbox.from_sizes(sample.size, recipe.input_size).scale[0]


def _compute_crop_length(length: int, fraction: float) -> int:
    return min(length, max(_MIN_CROP_SIZE, round(length * fraction / SIZE_STEP) * SIZE_STEP))


@lru_cache(8)
def _get_permutation(count: int, seed: int, cycle_index: int) -> np.ndarray:
    return np.random.default_rng([seed, count, cycle_index]).permutation(count)


class BatchDataset(torch.utils.data.Dataset):
    """An epoch samples each defective part about once. Good parts are cycled across epochs, so that all are used."""

    def __init__(self, dataset: Dataset, recipe: Recipe, process_index: int = 0, process_count: int = 1) -> None:
        self._dataset, self._recipe = dataset, recipe
        self._process_index, self._process_count = process_index, process_count
        self._defective_samples, self._good_samples = partition_samples(dataset.train)
        if not self._defective_samples:
            raise DataError(
                "no training image has a labeled defect",
                hint="add labels, or move labeled images to the training split",
            )
        self._good_fraction = min(recipe.good_share, len(self._good_samples) / len(dataset.train))
        samples_per_epoch = len(self._defective_samples) / (1 - self._good_fraction)
        self.steps_per_epoch = math.ceil(samples_per_epoch / (recipe.batch * process_count))

    def __len__(self) -> int:
        return self.steps_per_epoch * self._recipe.epochs

    def __getitem__(self, step: int) -> Batch:
        recipe, augmentation, size = self._recipe, self._recipe.augment, self._recipe.input_size
        if step >= len(self) * (1 - recipe.calm_share):
            augmentation = augmentation.model_copy(
                update={"mosaic": 0, "mixup": 0, "scale": augmentation.scale / 2, "stretch": 0}
            )
        else:
            size = _compute_crop_length(size[0], recipe.crop), _compute_crop_length(size[1], recipe.crop)
        first_index = (step * self._process_count + self._process_index) * recipe.batch
        labeled_images = [
            self._build_image(stream_index, size, augmentation)
            for stream_index in range(first_index, first_index + recipe.batch)
        ]
        images = np.stack([convert_to_network_input(image.pixels, 1) for image in labeled_images])
        image_indices = np.repeat(np.arange(len(labeled_images)), [len(image.boxes) for image in labeled_images])
        class_ids = np.concatenate([image.class_ids for image in labeled_images], dtype=np.int64)
        boxes = np.concatenate([image.boxes for image in labeled_images])
        return Batch(torch.from_numpy(images), Targets(*map(torch.from_numpy, (image_indices, class_ids, boxes))))

    @cached_property
    def _image_reader(self) -> Callable[[Sample], LabeledImage]:
        """Created lazily, so that each loader process has its own cache."""
        return create_cached_image_reader(self._dataset)

    def _build_image(self, stream_index: int, size: Size, augmentation: AugmentationConfig) -> LabeledImage:
        rng = np.random.default_rng([self._recipe.seed, stream_index])
        samples = self._iterate_samples(stream_index, rng)

        def draw_view(size: Size) -> LabeledImage:
            sample = next(samples)
            image = self._image_reader(sample)
            if rng.random() < (augmentation.copy_paste if len(image.boxes) else augmentation.synthesis):
                source_image = self._image_reader(self._defective_samples[rng.integers(len(self._defective_samples))])
                defect = cut_defect(source_image, int(rng.integers(len(source_image.boxes))))
                image = paste_defect(defect, image, self._dataset.full_scale, augmentation, rng) or image
            scale = compute_input_scale(sample, self._recipe)
            return sample_random_crop(image, size, scale, self._dataset.full_scale, augmentation, rng)

        def compose_image(size: Size) -> LabeledImage:
            return build_mosaic(size, draw_view, rng) if rng.random() < augmentation.mosaic else draw_view(size)

        image = compose_image(size)
        return apply_mixup(image, compose_image(size), rng) if rng.random() < augmentation.mixup else image

    def _iterate_samples(self, stream_index: int, rng: np.random.Generator) -> Iterator[Sample]:
        """Yield the sample scheduled at `stream_index`, then random samples."""
        previous_good_count, good_count = (
            int(count * self._good_fraction) for count in (stream_index, stream_index + 1)
        )
        if good_count > previous_good_count:
            pool, index = self._good_samples, previous_good_count
        else:
            pool, index = self._defective_samples, stream_index - previous_good_count
        yield pool[_get_permutation(len(pool), self._recipe.seed, index // len(pool))[index % len(pool)]]
        while True:
            pool = self._good_samples if rng.random() < self._good_fraction else self._defective_samples
            yield pool[rng.integers(len(pool))]
