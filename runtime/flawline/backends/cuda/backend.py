"""The GPU backend: upload, preprocessing, one CUDA graph for the network, decoding and NMS, and one synchronization."""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from cupy.cuda import runtime

from flawline.backends.cuda.arrays import DeviceArray, wrap_external_array
from flawline.backends.cuda.devices import get_gpu_info
from flawline.backends.cuda.engine import Engine
from flawline.backends.cuda.resources import CUDA_ERRORS, Context, create_stream, record_event
from flawline.backends.cuda.slot import Slot
from flawline.backends.cuda.staging import PinnedAllocator
from flawline.errors import BackendError, ModelError
from flawline.inference.backend import ComputePrecision, HeadOutputs, Job, Output
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import build_anchor_grid

_logger = logging.getLogger("flawline")


class GpuBackend:
    """Implements `flawline.inference.backend.Backend` on a CUDA device.

    `load_engine` is called with the device's context current. The backend owns the engine that it returns.
    """

    def __init__(
        self, load_engine: Callable[[], Engine], manifest: Manifest, device_index: int = 0, depth: int = 3
    ) -> None:
        self.depth = depth
        self._failure_reason: str | None = None
        self._context = context = Context(device_index)
        self._allocator = PinnedAllocator(context)
        with context.make_current(), ExitStack() as cleanup:
            # This stream waits for the callers' streams, since `wrap_gpu_array` runs before a slot is assigned.
            # It outlives `close`, which another thread may call concurrently.
            self._input_stream = create_stream()
            weakref.finalize(self, context.release_resource, runtime.streamDestroy, self._input_stream).atexit = False
            engine = load_engine()
            cleanup.callback(context.release_resource, engine.close)
            _check_engine_shapes(engine, manifest)
            gpu = get_gpu_info(device_index)
            self.name = f"cuda:{device_index} {gpu.name}: {engine.name}"
            self.precision: ComputePrecision = engine.precision
            self.max_batch_size = engine.input_shape[0]
            self._slots = []
            for _ in range(depth):
                self._slots.append(Slot(context, engine, manifest, self._allocator, gpu.integrated))
                cleanup.callback(self._slots[-1].close)
            self.has_cuda_graphs = self._capture_graphs()
            self._cleanup = cleanup.pop_all()

    def start_jobs(self, slot_index: int, jobs: Sequence[Job]) -> None:
        self._raise_if_failed()
        slot = self._slots[slot_index]
        try:
            with self._context.make_current():
                for job in jobs:
                    if isinstance(job.frame.data, DeviceArray):
                        with record_event(self._input_stream) as ready_event:
                            runtime.streamWaitEvent(slot.stream, ready_event)
                        break
                slot.enqueue_jobs(jobs)
        except BaseException as error:
            # Even an interrupt can leave a partial batch, whose results the next inference would write to the result
            # buffers of other frames.
            self._failure_reason = self._failure_reason or str(error) or "the GPU backend was interrupted"
            slot.drain_stream()
            raise

    def finish_jobs(self, slot_index: int) -> Sequence[Output]:
        try:
            with self._context.make_current():
                outputs = self._slots[slot_index].wait_for_outputs()
        except BackendError as error:
            self._failure_reason = self._failure_reason or str(error)
        self._raise_if_failed()
        return outputs

    def copy_head_outputs(self, slot_index: int) -> Sequence[HeadOutputs]:
        with self._context.make_current():
            return self._slots[slot_index].download_logits()

    def wrap_gpu_array(self, array: Any) -> DeviceArray:
        return wrap_external_array(array, self._context, self._input_stream)

    def allocate_host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._allocator.allocate_array(shape, dtype)

    def close(self) -> None:
        self._failure_reason = self._failure_reason or "the GPU backend is closed"
        self._cleanup.close()

    def _raise_if_failed(self) -> None:
        if self._failure_reason:
            raise BackendError(self._failure_reason)

    def _capture_graphs(self) -> bool:
        """Return True if every slot captured its CUDA graph."""
        for slot in self._slots:
            try:
                slot.build_cuda_graph()
            except (BackendError, *CUDA_ERRORS) as error:
                slot.run_warmup()  # raises too, unless the error is specific to graph capture
                _logger.warning("%s: CUDA graph capture failed (%s); using slower direct launches", self.name, error)
                return False
        return True


def _check_engine_shapes(engine: Engine, manifest: Manifest) -> None:
    """The kernels read the sizes that the manifest implies, while the engine writes those of its own tensors."""
    batch_size, (width, height) = engine.input_shape[0], manifest.input_size
    anchor_count = len(build_anchor_grid(manifest.input_size, manifest.strides))
    actual_shapes = [tuple(shape) for shape in (engine.input_shape, *engine.output_shapes)]
    expected_shapes = [
        (batch_size, manifest.channels, height, width),
        (batch_size, anchor_count, 4 * manifest.box_bins),
        (batch_size, anchor_count, len(manifest.classes)),
    ]
    if actual_shapes != expected_shapes:
        reason = f"engine tensor shapes {actual_shapes} do not match the manifest (expected {expected_shapes})"
        raise ModelError(f"{engine.name}: {reason}", hint="run `flawline build`")
