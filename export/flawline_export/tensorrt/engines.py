"""Builds a bundle's TensorRT engines, and runs the parity check on them if a GPU is available."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

import onnx

from flawline.backends.cuda.devices import get_gpu_info, get_gpu_unavailable_reason
from flawline.backends.tensorrt.library import load_tensorrt
from flawline.bundles.bundle import DEFAULT_MODEL, Bundle, EngineRecord, check_destination
from flawline.common.progress import show_progress
from flawline.errors import BackendError, ConfigError, FlawlineError, ModelError
from flawline.imaging.geometry import Size
from flawline.inference.parity import Parity, check_parity
from flawline.loading import is_bundled_model, locate_model
from flawline.manifest import Precision
from flawline_export.bundling import load_bundle_source, publish_bundle, stage_bundle
from flawline_export.graph.fp16_check import check_fp16_range
from flawline_export.tensorrt.builder import build_plan, resolve_target_gpus
from flawline_export.tensorrt.lowering import get_plugin_nodes

MAX_BATCH_SIZE = 64

_log = logging.getLogger("flawline")


class PluginMode(StrEnum):
    AUTO = "auto"  # both engines; the runtime selects the faster one that passes the parity check
    ALL = "all"
    NONE = "none"


_PLUGIN_CHOICES = {PluginMode.AUTO: [False, True], PluginMode.ALL: [True], PluginMode.NONE: [False]}


@dataclass(frozen=True)
class BuildSettings:
    precision: Precision | None = None  # by default, int8 for a bundle calibrated for it and fp16 for others
    plugins: PluginMode = PluginMode.AUTO
    plugin_library: Path | None = None
    batch: int = 1
    gpus: tuple[str, ...] = ()  # such as "sm_86" or "8.6"

    def __post_init__(self) -> None:
        if not 1 <= self.batch <= MAX_BATCH_SIZE:
            raise ConfigError(f"--batch must be between 1 and {MAX_BATCH_SIZE}, got {self.batch}")
        if self.precision == "fp32" and (self.plugins is PluginMode.ALL or self.plugin_library):
            raise ConfigError("the plugins are FP16, so --fp32 cannot use them", hint="pass --plugins none")
        if self.plugins is PluginMode.NONE and self.plugin_library:
            raise ConfigError("--plugin-library cannot be combined with --plugins none", hint="pass only one of them")


def build_engines(
    model: str | Path = DEFAULT_MODEL,
    output_directory: Path | None = None,
    settings: BuildSettings | None = None,
    *,
    size: Size | None = None,
    calibration_directory: Path | None = None,
    golden_directory: Path | None = None,
) -> Bundle:
    """Return the bundle with its engines replaced by new ones. An engine with plugins is listed first."""
    settings = settings or BuildSettings()
    gpus = resolve_target_gpus(settings.gpus)
    if settings.plugin_library:
        from flawline.backends.tensorrt.plugins import load_plugin_library

        load_plugin_library(settings.plugin_library)
    path = locate_model(model)
    output_directory = output_directory or get_default_destination(path)
    model_unchanged = False
    if path.is_dir() and not (calibration_directory or golden_directory):
        bundle = Bundle.open_directory(path)
        needs_calibration = settings.precision == "int8" and bundle.manifest.precision != "int8"
        model_unchanged = size in (None, bundle.manifest.input_size) and not needs_calibration
        if output_directory.is_dir() and path.samefile(output_directory):
            if is_bundled_model(path) or not os.access(path, os.W_OK):
                raise ConfigError("the bundle is read-only", path=path, hint="pass --out BUNDLE")
            if model_unchanged:
                return _add_engines(bundle, path, settings, gpus, lambda bundle: bundle)
    check_destination(output_directory)
    # An existing bundle's weights keep their type, regardless of the engines' precision.
    converts_weights = settings.precision == "int8" or path.suffix.lower() == ".safetensors"
    bundle_source = load_bundle_source(
        path, size, settings.precision if converts_weights else None, calibration_directory, golden_directory
    )
    with stage_bundle(bundle_source, output_directory, check_cpu=not model_unchanged) as bundle:
        return _add_engines(bundle, path, settings, gpus, partial(publish_bundle, output_directory=output_directory))


def get_default_destination(path: Path) -> Path:
    """Return `path` for a user bundle, else NAME.bundle: beside a file, or in the working directory if bundled."""
    if is_bundled_model(path):
        return Path(f"{path.name}.bundle")
    return path if path.is_dir() else path.with_suffix(".bundle")


def _add_engines(
    bundle: Bundle, model_path: Path, settings: BuildSettings, gpus: list[str], store_bundle: Callable[[Bundle], Bundle]
) -> Bundle:
    """Build each engine and call `store_bundle`. The native engine is first, so a plugin crash cannot lose it."""
    model = onnx.load_from_string(bundle.read_verified_file())
    precision = settings.precision or ("int8" if bundle.manifest.precision == "int8" else "fp16")
    plugin_mode = settings.plugins if precision != "fp32" and get_plugin_nodes(model) else PluginMode.NONE
    engines: list[tuple[EngineRecord, bytes]] = []
    failures: dict[str, FlawlineError] = {}
    if precision != "fp32":
        try:
            check_fp16_range(model, bundle.manifest, bundle.golden().frames)
        except ModelError as error:
            raise error.with_path(model_path) from error
    for use_plugins in _PLUGIN_CHOICES[plugin_mode]:
        description = "engine with plugins" if use_plugins else "engine with native layers"
        try:
            with show_progress(f"Building the {description}"):
                engines.insert(0, _build_engine(bundle, model, precision, use_plugins, settings, gpus))
        except FlawlineError as error:
            failures[description] = error
        except Exception as error:  # TensorRT's bindings and CuPy raise built-in exception types
            failures[description] = BackendError(f"{type(error).__name__}: {error}")
        else:
            stored_bundle = store_bundle(bundle.save_engines(engines))
    if not engines:
        raise next(iter(failures.values())).with_path(model_path)
    for description, failure in failures.items():
        _log.warning("the %s was skipped: %s", description, failure)
    return stored_bundle


def _build_engine(
    bundle: Bundle,
    model: onnx.ModelProto,
    precision: Precision,
    use_plugins: bool,
    settings: BuildSettings,
    gpus: list[str],
) -> tuple[EngineRecord, bytes]:
    """Build one plan, and run the parity check on it if this machine has the target GPU."""
    tensorrt = load_tensorrt()
    plan = build_plan(model, bundle.manifest.input_size, precision, use_plugins, settings.batch, gpus)
    record = EngineRecord(
        package=tensorrt.package,
        version=tensorrt.version,
        gpus=gpus,
        precision=precision,
        batch=settings.batch,
        plugin_layers=plan.plugin_layers,
        kernel_count=plan.kernel_count,
        plugin_library=settings.plugin_library.name if use_plugins and settings.plugin_library else None,
    )
    if not get_unverifiable_reason(gpus):
        record = record.model_copy(update={"parity": _check_engine_parity(bundle, record, plan.content)})
    return record, plan.content


def get_unverifiable_reason(gpus: list[str]) -> str | None:
    """Return the reason why this machine cannot run an engine that targets `gpus`, or None if it can."""
    if reason := get_gpu_unavailable_reason():
        return reason
    gpu = get_gpu_info()
    return f"the {gpu.name} is not {' or '.join(gpus)}" if gpus and gpu.architecture not in gpus else None


def _check_engine_parity(bundle: Bundle, record: EngineRecord, plan: bytes) -> Parity:
    from flawline.backends.cuda.backend import GpuBackend
    from flawline.backends.tensorrt.engine import TensorRTEngine

    with closing(GpuBackend(lambda: TensorRTEngine(plan, record), bundle.manifest)) as backend:
        return check_parity(backend, bundle.golden(), bundle.manifest)
