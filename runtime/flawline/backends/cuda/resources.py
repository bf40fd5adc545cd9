"""CUDA contexts, memory, events and graphs, through CuPy's bindings. Streams, events and pointers are integers."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from cupy.cuda import driver, runtime

from flawline.errors import BackendError
from flawline_kernels.errors import KernelError

CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError, KernelError)


class Context:
    """The CUDA context of GPU `index`: the current one (such as PyCUDA's) if there is one, else the primary context."""

    def __init__(self, index: int) -> None:
        self.index = index
        try:
            runtime.getDeviceCount()  # initializes the driver
            self.handle = previous_handle = driver.ctxGetCurrent()
            if not previous_handle or driver.ctxGetDevice() != index:
                runtime.setDevice(index)  # since CUDA 12 this also creates the primary context and makes it current
                self.handle = driver.ctxGetCurrent()
                driver.ctxSetCurrent(previous_handle)
        except CUDA_ERRORS as error:
            raise BackendError(f"cuda:{index} failed to initialize ({error})", hint="run `flawline doctor`") from error

    def make_current(self) -> "_ContextScope":
        """Make this context current for a `with` block, then restore the caller's. CUDA errors become BackendError."""
        return _ContextScope(self)

    def release_resource(self, destroy: Callable[..., object], *handles: int) -> None:
        """Call `destroy(*handles)` in this context, and ignore CUDA errors.

        After a fatal error every call in the context fails, and its resources are freed at process exit.
        """
        with suppress(BackendError), self.make_current():
            destroy(*handles)


class _ContextScope:
    """A class, since a generator-based context manager costs several microseconds, twice for each frame."""

    __slots__ = ("_context", "_previous_handle")

    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> None:
        try:
            self._previous_handle = driver.ctxGetCurrent()
            if self._previous_handle != self._context.handle:
                driver.ctxSetCurrent(self._context.handle)
        except CUDA_ERRORS as error:
            raise self._wrap_error(error) from error

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._previous_handle != self._context.handle:
                driver.ctxSetCurrent(self._previous_handle)
        except CUDA_ERRORS as restore_error:
            error = restore_error
        if isinstance(error, CUDA_ERRORS):
            raise self._wrap_error(error) from error

    def _wrap_error(self, error: BaseException) -> BackendError:
        return BackendError(f"cuda:{self._context.index}: {error}")


class Memory:
    """An allocation that is released by `free`, or when it is garbage-collected."""

    def __init__(self, context: Context, pointer: int, size: int, destroy: Callable[[int], object]) -> None:
        self.pointer, self.size = pointer, size
        self._finalizer = weakref.finalize(self, context.release_resource, destroy, pointer)
        self._finalizer.atexit = False

    def free(self) -> None:
        self._finalizer()


class DeviceMemory(Memory):
    def __init__(self, context: Context, size: int) -> None:
        super().__init__(context, runtime.malloc(size), size, runtime.free)


class PinnedMemory(Memory):
    """Host memory that kernels access at the same address. `np.asarray` returns a byte view that keeps it alive."""

    def __init__(self, context: Context, size: int) -> None:
        pointer = runtime.hostAlloc(size, runtime.hostAllocPortable | runtime.hostAllocMapped)
        super().__init__(context, pointer, size, runtime.freeHost)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (pointer, False)}


def create_stream() -> int:
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


@contextmanager
def record_event(stream: int) -> Iterator[int]:
    """Yield an event for the work now enqueued on `stream`. Enqueued waits stay valid after it is destroyed."""
    event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
    try:
        runtime.eventRecord(event, stream)
        yield event
    finally:
        runtime.eventDestroy(event)


def upload_to_device(context: Context, array: np.ndarray, stream: int) -> DeviceMemory:
    """Copy `array` to new device memory, and synchronize `stream`.

    cudaMemcpy may return before the transfer completes, and non-blocking streams would not wait for it.
    """
    array = np.ascontiguousarray(array)
    memory = DeviceMemory(context, array.nbytes)
    runtime.memcpyAsync(memory.pointer, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, stream)
    runtime.streamSynchronize(stream)
    return memory


def download_to_host(pointer: int, shape: tuple[int, ...], dtype: np.dtype, stream: int) -> np.ndarray:
    """Copy an array of `shape` and `dtype` from device address `pointer`, and synchronize `stream`."""
    array = np.empty(shape, dtype)
    runtime.memcpyAsync(array.ctypes.data, pointer, array.nbytes, runtime.memcpyDeviceToHost, stream)
    runtime.streamSynchronize(stream)
    return array


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Garbage collection may free CUDA memory, which CUDA prohibits on a thread that is capturing a graph."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_pause_garbage_collection()
def capture_cuda_graph(stream: int, enqueue_work: Callable[[], object]) -> int:
    """Return an executable graph of what `enqueue_work` adds to `stream`. Other threads may use CUDA concurrently."""
    runtime.streamBeginCapture(stream, runtime.streamCaptureModeThreadLocal)
    try:
        enqueue_work()
    except BaseException:
        with suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(stream))
        raise
    graph = runtime.streamEndCapture(stream)
    try:
        return runtime.graphInstantiate(graph)
    finally:
        runtime.graphDestroy(graph)
