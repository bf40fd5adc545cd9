"""Writes any model as a bundle. It is staged and checked in a temporary directory, so a failure changes nothing."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from flawline.bundles import onnx_graph
from flawline.bundles.bundle import MANIFEST_FILE, Bundle, check_destination
from flawline.errors import ConfigError, ModelError
from flawline.imaging.geometry import Size
from flawline.loading import locate_model, open_model
from flawline.manifest import Manifest, Precision
from flawline_export.graph.quantization import list_calibration_images, quantize_model

_log = logging.getLogger("flawline")


@dataclass(frozen=True, eq=False)
class BundleSource:
    """The inputs of a bundle. `origin` is the bundle that they were loaded from, if any."""

    model: onnx.ModelProto
    manifest: Manifest
    golden_frames: list[np.ndarray]
    origin: Bundle | None = None

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        model = onnx.load_from_string(bundle.read_verified_file())
        return cls(model, bundle.manifest, bundle.golden().frames, bundle)

    def write_bundle(self, path: Path) -> Bundle:
        bundle = Bundle.write_directory(path, self.model.SerializeToString(), self.manifest, self.golden_frames)
        calibration = self.origin and self.origin.contents.calibration
        return bundle.save_thresholds(self.manifest.thresholds, calibration) if calibration else bundle

    def convert_precision(self, precision: Precision) -> Self:
        model = onnx_graph.remove_quantizers(self.model)
        model = onnx_graph.convert_float_tensors(model, np.float16 if precision == "fp16" else np.float32)
        return replace(self, model=model).replace_manifest_fields(precision=precision)

    def replace_manifest_fields(self, **fields: Any) -> Self:
        return replace(self, manifest=self.manifest.model_copy(update=fields))


def export_model(
    model: str | Path,
    output_directory: Path,
    *,
    size: Size | None = None,
    precision: Precision | None = None,
    calibration_directory: Path | None = None,
    golden_directory: Path | None = None,
) -> Bundle:
    """Write a bundle that passes the parity check on the CPU. A checkpoint is stored as FP16 by default."""
    check_destination(output_directory)
    with stage_bundle(
        load_bundle_source(model, size, precision, calibration_directory, golden_directory), output_directory
    ) as bundle:
        return publish_bundle(bundle, output_directory)


def convert_checkpoint(path: Path, output_directory: Path) -> None:
    """Convert a checkpoint for the runtime, which runs the parity check itself."""
    load_bundle_source(path).write_bundle(output_directory)


def load_bundle_source(
    model: str | Path,
    size: Size | None = None,
    precision: Precision | None = None,
    calibration_directory: Path | None = None,
    golden_directory: Path | None = None,
) -> BundleSource:
    """Load `model` and convert it to `size` and `precision`. `calibration_directory` contains images for INT8."""
    if calibration_directory and precision != "int8":
        raise ConfigError(f"--calibration {calibration_directory} applies only to INT8", hint="add --int8")
    image_paths = list_calibration_images(calibration_directory) if calibration_directory else []
    path = locate_model(model)
    if path.suffix.lower() == ".safetensors" and path.is_file() and golden_directory is None:
        from flawline_export.checkpoint import read_checkpoint

        source, precision = BundleSource(*read_checkpoint(path)), precision or "fp16"
    else:
        source = BundleSource.from_bundle(open_model(model, golden_directory))
    try:
        if size:
            onnx_graph.fix_input_shape(source.model, 1, size)
            source = source.replace_manifest_fields(input_size=size)
        if precision in ("fp16", "fp32"):
            return source.convert_precision(precision)
    except ModelError as error:
        raise error.with_path(path) from error
    if image_paths:
        quantized = quantize_model(source.model, source.manifest, image_paths, source.golden_frames)
        return replace(source, model=quantized).replace_manifest_fields(precision="int8")
    if precision == "int8" and source.manifest.precision != "int8":
        raise ConfigError("is not calibrated for INT8", path=path, hint="pass --calibration DIR with typical frames")
    return source


@contextmanager
def stage_bundle(source: BundleSource, output_directory: Path, check_cpu: bool = True) -> Iterator[Bundle]:
    """Yield a temporary bundle that passes the parity check on the CPU and may replace `output_directory`.

    `check_cpu=False` skips the CPU's parity check, which an unchanged bundle passed when it was exported.
    """
    from flawline import Detector

    with tempfile.TemporaryDirectory(prefix="flawline-") as temporary_directory:
        bundle = source.write_bundle(Path(temporary_directory, "bundle"))
        existing_bundle = _open_existing_bundle(output_directory)
        bundle = _carry_over_thresholds(existing_bundle, bundle)
        if check_cpu:
            Detector(bundle, "cpu").close()
        calibrated_manifests = [
            prior.manifest for prior in (source.origin, existing_bundle) if prior and prior.contents.calibration
        ]
        warning = None
        if calibrated_manifests and (
            calibrated_at := _format_operating_point(calibrated_manifests[0])
        ) != _format_operating_point(source.manifest):
            warning = f"thresholds were calibrated at {calibrated_at}; run `flawline calibrate` again"
            record = (bundle.contents.calibration or {}) | {"supported": False, "notes": [f"The {warning}."]}
            bundle = bundle.save_thresholds(bundle.manifest.thresholds, record)
        yield bundle
    if warning:
        _log.warning("%s: its %s", output_directory, warning)


def _format_operating_point(manifest: Manifest) -> str:
    """Format the settings that change the scores enough to invalidate a threshold calibration."""
    return "{}x{} in {}".format(*manifest.input_size, "INT8" if manifest.precision == "int8" else "floating point")


def publish_bundle(bundle: Bundle, output_directory: Path) -> Bundle:
    """Copy a staged bundle to `output_directory`, preserving its calibrated thresholds and user files."""
    existing_bundle = _open_existing_bundle(output_directory)
    bundle = _carry_over_thresholds(existing_bundle, bundle)
    if existing_bundle and existing_bundle.engines and not bundle.engines:
        _log.warning(
            "%s: the existing engines are removed; run `flawline build %s`", output_directory, output_directory
        )
    return bundle.copy_to_directory(output_directory)


def _open_existing_bundle(directory: Path) -> Bundle | None:
    return Bundle.open_directory(directory) if (directory / MANIFEST_FILE).exists() else None


def _carry_over_thresholds(existing_bundle: Bundle | None, bundle: Bundle) -> Bundle:
    """Store the thresholds of `existing_bundle` in `bundle` if both contain the same network.

    Thresholds are valid only for their weights, so raise `ConfigError` instead of overwriting calibrated ones.
    """
    if existing_bundle is None:
        return bundle
    thresholds, calibration = existing_bundle.manifest.thresholds, existing_bundle.contents.calibration
    has_conflict = bundle.contents.calibration and thresholds != bundle.manifest.thresholds
    if not has_conflict and _is_same_network(existing_bundle, bundle):
        return bundle.save_thresholds(thresholds, bundle.contents.calibration or calibration)
    if calibration is not None:
        mismatch = "differ from this model's" if has_conflict else "do not apply to this model's weights"
        raise ConfigError(
            f"contains calibrated thresholds that {mismatch}",
            path=existing_bundle.path,
            hint="specify another --out, or delete it first",
        )
    return bundle


def _is_same_network(existing_bundle: Bundle, bundle: Bundle) -> bool:
    """Compare the classes and weights, ignoring the input size and precision."""
    if existing_bundle.manifest.classes != bundle.manifest.classes:
        return False
    if existing_bundle.checksum == bundle.checksum:
        return True
    try:
        existing_weights, new_weights = (
            onnx_graph.get_initializer_arrays(
                onnx_graph.convert_to_reference(onnx.load_from_string(candidate.read_verified_file()))
            )
            for candidate in (existing_bundle, bundle)
        )
    except ModelError:
        return False
    return existing_weights.keys() == new_weights.keys() and all(
        values.shape == new_weights[name].shape and np.allclose(values, new_weights[name], rtol=1e-3, atol=1e-6)
        for name, values in existing_weights.items()
    )
