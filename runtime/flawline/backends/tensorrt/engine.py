"""Runs a TensorRT engine. No other part of the GPU pipeline depends on TensorRT."""

import shlex
from contextlib import suppress
from typing import Any

import numpy as np

from flawline.backends.cuda.devices import get_gpu_info
from flawline.backends.tensorrt.library import load_tensorrt
from flawline.bundles.bundle import Bundle, EngineRecord
from flawline.bundles.onnx_graph import INPUT_NAME, OUTPUT_NAMES
from flawline.errors import BackendError, ModelError
from flawline_kernels.cache import CacheEntry
from flawline_kernels.contract import FIELDS


def load_engine(bundle: Bundle, record: EngineRecord) -> "TensorRTEngine":
    """Load one of a bundle's engines on the current device."""
    tensorrt = load_tensorrt()
    plan = bundle.read_verified_file(record.file)
    try:
        if (record.package, record.version) != (tensorrt.package, tensorrt.version):
            raise ModelError(f"the engine was built by {record.package} {record.version}, but {tensorrt} is installed")
        return TensorRTEngine(plan, record)
    except ModelError as error:
        raise ModelError(
            str(error), path=bundle.path / record.file, hint=f"run `{_format_rebuild_command(bundle, record)}`"
        ) from error


def _format_rebuild_command(bundle: Bundle, record: EngineRecord) -> str:
    batch_arguments = ["--batch", str(record.batch)] if record.batch > 1 else []
    return shlex.join(["flawline", "build", str(bundle.path), f"--{record.precision}", *batch_arguments])


class TensorRTEngine:
    """Implements `flawline.backends.cuda.engine.Engine` for a serialized TensorRT plan."""

    def __init__(self, plan: bytes, record: EngineRecord) -> None:
        self._tensorrt = tensorrt = load_tensorrt()
        if record.plugin_layers:
            from flawline.backends.tensorrt.plugins import register_plugins

            register_plugins()
        with tensorrt.capture_log() as log:
            self._runtime = tensorrt.api.Runtime(tensorrt.logger)  # must outlive the engine
            self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise ModelError(_describe_load_failure(record, log.cause))
        self.precision = record.precision
        self.name = f"{tensorrt} {record.precision} with {record.plugin_layers or 'no'} plugin layers"
        self.input_shape: Any = tuple(engine.get_tensor_shape(INPUT_NAME))
        self.output_shapes: Any = tuple(tuple(engine.get_tensor_shape(name)) for name in OUTPUT_NAMES)
        self.input_dtype, self.output_dtype = (
            np.dtype(tensorrt.api.nptype(engine.get_tensor_dtype(name))) for name in (INPUT_NAME, OUTPUT_NAMES[0])
        )
        # TensorRT-RTX compiles for this GPU when it creates an execution context. The cache skips that on later loads.
        self._config = self._runtime_cache = None
        self._cache_entry: CacheEntry | None = None
        if tensorrt.is_rtx:
            self._config = engine.create_runtime_config()
            self._runtime_cache = self._config.create_runtime_cache()
            self._cache_entry = tensorrt.get_cache_entry(plan)
            if serialized_cache := self._cache_entry.read_bytes():
                with tensorrt.capture_log():
                    self._runtime_cache.deserialize(serialized_cache)  # rejects a cache from another GPU
            self._config.set_runtime_cache(self._runtime_cache)

    def create_executor(self) -> "TensorRTExecutor":
        with self._tensorrt.capture_log() as log:
            context = self._engine.create_execution_context(*([self._config] if self._config else []))
        if context is None:
            raise BackendError(
                f"{self.name} failed to create an execution context ({log.cause})",
                hint="free GPU memory, or use a smaller batch size",
            )
        if self._runtime_cache and self._cache_entry:
            self._cache_entry.write_bytes(bytes(self._runtime_cache.serialize()))
            self._cache_entry = None  # later contexts add nothing to the cache
        return TensorRTExecutor(context, self.name)

    def close(self) -> None:
        self._config = self._runtime_cache = self._engine = self._runtime = None  # freed in this order


class TensorRTExecutor:
    def __init__(self, context: Any, engine_name: str) -> None:
        self._context, self._engine_name = context, engine_name

    def enqueue(self, stream: int, images: int, box_logits: int, class_logits: int) -> None:
        bindings = zip((INPUT_NAME, *OUTPUT_NAMES), (images, box_logits, class_logits), strict=True)
        with load_tensorrt().capture_log() as log:
            succeeded = all(self._context.set_tensor_address(*binding) for binding in bindings)
            succeeded = succeeded and self._context.execute_async_v3(stream)
        if not succeeded or log.errors:  # a plugin's failure may appear only in the log
            raise BackendError(f"{self._engine_name} failed: {log.cause}")

    def close(self) -> None:
        self._context = None


def _describe_load_failure(record: EngineRecord, cause: str) -> str:
    """TensorRT returns no error code, so `cause`, its logged error, is the only evidence of a missing plugin."""
    if "plugin" in cause.lower() or any(op_type in cause for op_type in FIELDS):
        return f"the engine requires a plugin that this version of flawline doesn't provide ({cause})"
    with suppress(ImportError, RuntimeError):  # no CuPy, or no GPU to query
        from cupy.cuda import runtime

        gpu = get_gpu_info(runtime.getDevice())
        if record.gpus and gpu.architecture not in record.gpus:
            return f"the engine was built for {', '.join(record.gpus)}, and the {gpu.name} is {gpu.architecture}"
    return f"the engine doesn't load on this machine ({cause})"
