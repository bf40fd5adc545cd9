"""The frames and models on which flawline and Ultralytics are compared."""

from functools import cached_property
from pathlib import Path

from flawline.bundles.bundle import Bundle
from flawline.common.sequences import interleave_sequences, subsample_evenly
from flawline.errors import ConfigError
from flawline.images import write_image
from flawline.imaging.frames import convert_channels
from flawline.loading import open_model
from flawline.manifest import Precision
from flawline_bench.baselines.ultralytics.networks import UltralyticsBaseline
from flawline_bench.harness.cache import get_or_build_directory
from flawline_bench.suites.latency import MAX_FRAMES, FramesBySource
from flawline_export.bundling import export_model
from flawline_train.data.dataset import partition_samples
from flawline_train.evaluation.eval_dataset import load_eval_dataset

_CALIBRATION_IMAGE_COUNT = 64


class BenchmarkInputs:
    """Frames and INT8 calibration images come from the training split. The validation split is only for accuracy."""

    def __init__(self, data_path: Path, split_path: Path | None, size: int, **models: str) -> None:
        self.size = size
        self._bundles = {name: open_model(model) for name, model in models.items()}
        for name, bundle in self._bundles.items():
            if bundle.manifest.architecture != name or bundle.manifest.bit_depth != 8:
                raise ConfigError(f"not an 8-bit {name} model", path=models[name], hint=f"pass one with --{name}")
        self.samples = load_eval_dataset(data_path, split_path, split_name="train").samples

    @cached_property
    def frames(self) -> FramesBySource:
        """Alternating defective and good parts, with the channel count of the flawline models."""
        groups = [subsample_evenly(group, MAX_FRAMES // 2) for group in partition_samples(self.samples)]
        channels = max(bundle.manifest.channels for bundle in self._bundles.values())
        frames = {
            str(sample.path): convert_channels(sample.read_pixels(8), channels)
            for sample in interleave_sequences(*groups)
        }
        for source, frame in frames.items():
            if frame.itemsize > 1:
                raise ConfigError(
                    "Ultralytics does not support a bit depth above 8", path=source, hint="use 8-bit data"
                )
        return frames

    def create_baseline(self, name: str) -> UltralyticsBaseline:
        return UltralyticsBaseline(name, self.size, list(self.frames.values()))

    def export_flawline_model(self, name: str, precision: Precision = "fp16") -> Bundle:
        source, input_size = self._bundles[name], (self.size, self.size)
        calibration = self._prepare_calibration_images() if precision == "int8" else None

        def write_bundle(directory: Path) -> None:
            export_model(
                source.path, directory, size=input_size, precision=precision, calibration_directory=calibration
            )

        cache_key = [source.checksum, source.manifest, calibration]
        return Bundle.open_directory(
            get_or_build_directory("models", f"{name}-{self.size}-{precision}", cache_key, write_bundle)
        )

    def _prepare_calibration_images(self) -> Path:
        frames = [sample.read_pixels(8) for sample in subsample_evenly(self.samples, _CALIBRATION_IMAGE_COUNT)]

        def write_images(directory: Path) -> None:
            for index, frame in enumerate(frames):
                write_image(directory / f"{index:03}.png", frame)

        return get_or_build_directory("images", "calibration", frames, write_images)
