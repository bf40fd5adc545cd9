"""A checkpoint's manifest, thresholds and golden frames, all computed from the training split."""

from collections.abc import Sequence

import numpy as np

from flawline.common.sequences import interleave_sequences
from flawline.imaging.frame_stats import measure_frame
from flawline.imaging.frames import convert_to_model_pixels
from flawline.manifest import FrameProfile, Manifest
from flawline.tasks.detection.decode import Detections
from flawline_train.checkpoint import Checkpoint
from flawline_train.data.dataset import Dataset, Sample, partition_samples
from flawline_train.data.training_digests import add_training_digests
from flawline_train.evaluation.metrics import MIN_EVAL_THRESHOLD
from flawline_train.models import STRIDES, Network
from flawline_train.predictor import Predictor
from flawline_train.training.batches import compute_input_scale
from flawline_train.training.recipe import Recipe

_MAX_SAMPLE_COUNT = 100  # of defective samples; the other sample limits are scaled from it
_GOLDEN_PAIR_COUNT = 3
_MAX_THRESHOLD, _MIN_THRESHOLD = 0.15, 0.01


def build_training_manifest(dataset: Dataset, recipe: Recipe) -> Manifest:
    """Build the manifest, with provisional thresholds."""
    config, full_scale = recipe.config, dataset.full_scale
    frame_stats = [
        measure_frame(sample.read_pixels(dataset.bit_depth), full_scale)
        for sample in _subsample_randomly(dataset.train, 2 * _MAX_SAMPLE_COUNT)
    ]
    widths, heights = zip(*(sample.size for sample in dataset.train), strict=True)
    brightness, contrast = [stats.brightness for stats in frame_stats], [stats.contrast for stats in frame_stats]
    profile = FrameProfile(
        width=(min(widths), max(widths)),
        height=(min(heights), max(heights)),
        brightness=(min(brightness), max(brightness)),
        contrast=(min(contrast), max(contrast)),
        scale=float(np.median([compute_input_scale(sample, recipe) for sample in dataset.train])),
        tiled=recipe.tile_scale is not None,
    )
    return Manifest(
        architecture=recipe.model,
        network=config.model_dump(),
        classes=dataset.classes,
        input_size=recipe.input_size,
        channels=dataset.channels,
        bit_depth=dataset.bit_depth,
        bit_depth_guessed=dataset.bit_depth_guessed,
        strides=STRIDES,
        box_bins=config.box_bins,
        thresholds=[_MAX_THRESHOLD] * len(dataset.classes),
        training_frames=add_training_digests(profile, dataset.train),
    )


def detect_samples(network: Network, manifest: Manifest, samples: Sequence[Sample]) -> list[Detections]:
    """Return each sample's detections down to `MIN_EVAL_THRESHOLD`, as scoring requires."""
    predictor = Predictor(network, _replace_thresholds(manifest, MIN_EVAL_THRESHOLD))
    return predictor(sample.read_pixels(manifest.bit_depth) for sample in samples)


def build_checkpoint(network: Network, manifest: Manifest, dataset: Dataset) -> Checkpoint:
    """Select the default threshold and the golden frames for a trained `network`."""
    defective_samples, good_samples = partition_samples(dataset.train)
    defective_samples = _subsample_randomly(defective_samples, _MAX_SAMPLE_COUNT)
    good_samples = _subsample_randomly(good_samples, _MAX_SAMPLE_COUNT // 4)
    samples = defective_samples + good_samples
    max_scores = {
        sample: float(detections.scores.max(initial=0))
        for sample, detections in zip(samples, detect_samples(network, manifest, samples), strict=True)
    }
    # Low enough to reject 95% of the defective parts, and capped because unseen parts score lower.
    quantile = np.quantile([max_scores[sample] for sample in defective_samples], 0.05)
    threshold = quantile.clip(_MIN_THRESHOLD, _MAX_THRESHOLD)

    # The highest-scoring sample of each class first, then the others by score.
    ranked_samples = sorted(defective_samples, key=lambda sample: -max_scores[sample])
    best_per_class = {sample.class_ids[0]: sample for sample in reversed(ranked_samples)}.values()
    golden_defective = sorted(ranked_samples, key=lambda sample: sample not in best_per_class)[:_GOLDEN_PAIR_COUNT]
    ranked_good = sorted(good_samples, key=max_scores.__getitem__)
    golden_samples = interleave_sequences(golden_defective, ranked_good[: len(golden_defective)])
    frames = [convert_to_model_pixels(sample.read_pixels(manifest.bit_depth), manifest) for sample in golden_samples]
    return Checkpoint(network, _replace_thresholds(manifest, round(float(threshold), 3)), frames)


def _replace_thresholds(manifest: Manifest, threshold: float) -> Manifest:
    return manifest.model_copy(update={"thresholds": [threshold] * len(manifest.classes)})


def _subsample_randomly(samples: list[Sample], max_count: int) -> list[Sample]:
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))[:max_count]]
