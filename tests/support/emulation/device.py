"""An emulated CUDA device: it replaces CuPy's runtime and driver bindings, and runs kernels on the CPU emulator.

It defers execution as long as CUDA allows. Work stays queued until a call synchronizes with it, and then only that work
and its dependencies run, so a missing synchronization or a premature buffer reuse fails deterministically. New and
freed memory is filled with a poison byte. As in CUDA, calls fail during a capture, after a fault or in another context.
"""

import ctypes
import itertools
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from unittest import mock

import numpy as np
from cupy.cuda import driver, runtime

from flawline.backends.cuda.resources import Context
from support.emulation.kernels import Emulator

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, NO_CONTEXT, INVALID_HANDLE = 1, 2, 101, 201, 400
ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 700, 900, 901

_HANDLES = itertools.count(0x1000, 0x10)
_POISON_BYTE, _GUARD_BYTES = 0xCD, 256
_RUNTIME_CALLS, _DRIVER_CALLS = [], ["ctxGetCurrent", "ctxSetCurrent", "ctxGetDevice"]


@dataclass(eq=False)
class _Stream:
    context: int
    is_blocking: bool
    queue: list = field(default_factory=list)
    dequeued_count: int = 0
    captured_work: list | None = None
    is_invalidated: bool = False

    @property
    def end_position(self):
        return self.dequeued_count + len(self.queue)


@dataclass(eq=False)
class _Event:
    context: int
    sync_points: list = field(default_factory=list)  # (stream, queue position)
    timestamp: float = 0.0


@dataclass(eq=False)
class _Allocation:
    storage: np.ndarray
    pointer: int
    size: int
    is_pinned: bool
    context: int

    @property
    def offset(self):
        return self.pointer - self.storage.ctypes.data


class _ThreadState(threading.local):
    context = 0
    capturing_stream = None
    is_on_device = False  # True while queued work runs


def _emulate_runtime_call(needs_context=True, synchronizes=False):
    """Register a method as a CUDA runtime call. `synchronizes` marks calls that CUDA prohibits during a capture."""

    def wrap_method(method):
        @wraps(method)
        def call_method(self, *arguments):
            with self._lock:
                self.call_counts[method.__name__] += 1
                if needs_context:
                    self._check_condition(self._thread_state.context, NO_CONTEXT)
                    self._check_condition(not self.fault_status, self.fault_status)
                if status := self.injected_errors.pop(method.__name__, None):
                    raise runtime.CUDARuntimeError(status)
                if synchronizes and self._thread_state.capturing_stream:
                    self._thread_state.capturing_stream.is_invalidated = True
                    raise runtime.CUDARuntimeError(CAPTURE_UNSUPPORTED)
                return method(self, *arguments)

        _RUNTIME_CALLS.append(method.__name__)
        return call_method

    return wrap_method


class EmulatedDevice:
    """Records CUDA calls and injects errors.

    `call_counts` counts calls by name, and `copies` lists (direction, byte count) for each copy.
    `injected_errors[name] = status` makes the next call of that name fail with `status`.
    """

    def __init__(self, is_integrated=False, device_count=1):
        self.is_integrated, self.device_count = is_integrated, device_count
        self.call_counts, self.injected_errors, self.copies, self.fault_status = Counter(), {}, [], 0
        self.emulator = Emulator(self.enqueue_work)
        self._lock, self._thread_state = threading.RLock(), _ThreadState()
        self._contexts, self._legacy_streams = {}, {}
        self._streams, self._events, self._graphs, self._allocations, self._freed_allocations = {}, {}, {}, {}, []
        self._primary_contexts = [self.create_context(device_index) for device_index in range(device_count)]

    @contextmanager
    def patch_cuda_bindings(self):
        with (
            mock.patch.multiple(runtime, **{name: getattr(self, name) for name in _RUNTIME_CALLS}),
            mock.patch.multiple(driver, **{name: getattr(self, name) for name in _DRIVER_CALLS}),
            self.emulator.patch_launcher(),
        ):
            try:
                yield self
            finally:
                self._detach_finalizers()

    # Test helpers

    def create_context(self, device_index=0):
        handle = next(_HANDLES)
        self._contexts[handle], self._legacy_streams[handle] = device_index, _Stream(handle, is_blocking=True)
        return handle

    def enqueue_work(self, stream, work):
        """Enqueue the function `work` like a kernel. Any work that it enqueues runs immediately, as part of it."""
        with self._lock:
            if self._thread_state.is_on_device:
                return work()
            self._check_condition(not self.fault_status, self.fault_status)
            stream_state = self._get_stream(stream)
            self._check_condition(not stream_state.is_invalidated, CAPTURE_INVALIDATED)
            (stream_state.queue if stream_state.captured_work is None else stream_state.captured_work).append(work)

    def trigger_fault(self):
        """Emulate a kernel's out-of-bounds access. Call this from queued work."""
        self.fault_status = ILLEGAL_ADDRESS

    @property
    def is_capturing(self):
        return self._thread_state.capturing_stream is not None

    @property
    def resource_counts(self):
        tables = {"memory": self._allocations, "streams": self._streams, "graphs": self._graphs, "events": self._events}
        return {resource_type: len(table) for resource_type, table in tables.items()}

    def view_memory(self, pointer, shape, dtype):
        """Return a NumPy view of the device memory at `pointer`."""
        allocation = self._find_allocation(pointer, int(np.prod(shape)) * np.dtype(dtype).itemsize)
        assert allocation, f"an array of shape {shape} at {pointer:#x} is not within one allocation"
        return np.ndarray(shape, dtype, allocation.storage, pointer - allocation.storage.ctypes.data)

    # Driver API

    def ctxGetCurrent(self):
        return self._thread_state.context

    def ctxSetCurrent(self, context):
        assert not context or context in self._contexts
        self._thread_state.context = context

    def ctxGetDevice(self):
        return self._contexts[self._thread_state.context]

    # Runtime API

    @_emulate_runtime_call(needs_context=False)
    def driverGetVersion(self):
        return runtime.runtimeGetVersion()

    @_emulate_runtime_call(needs_context=False)
    def getDeviceCount(self):
        return self.device_count

    @_emulate_runtime_call(needs_context=False)
    def getDevice(self):
        return self._contexts.get(self._thread_state.context, 0)

    @_emulate_runtime_call(needs_context=False)
    def setDevice(self, device_index):
        self._check_condition(0 <= device_index < self.device_count, INVALID_DEVICE)
        self._thread_state.context = self._primary_contexts[device_index]

    @_emulate_runtime_call(needs_context=False)
    def getDeviceProperties(self, device_index):
        self._check_condition(0 <= device_index < self.device_count, INVALID_DEVICE)
        return {
            "name": b"Emulated device",
            "major": 8,
            "minor": 6,
            "integrated": int(self.is_integrated),
            "totalGlobalMem": 8 << 30,
            "multiProcessorCount": 2,
        }

    @_emulate_runtime_call(synchronizes=True)
    def malloc(self, size):
        return self._allocate_memory(size, is_pinned=False)

    @_emulate_runtime_call(synchronizes=True)
    def hostAlloc(self, size, flags):
        return self._allocate_memory(size, is_pinned=True)

    @_emulate_runtime_call(synchronizes=True)
    def free(self, pointer):
        self._free_memory(pointer, is_pinned=False)

    @_emulate_runtime_call(synchronizes=True)
    def freeHost(self, pointer):
        self._free_memory(pointer, is_pinned=True)

    @_emulate_runtime_call()
    def pointerGetAttributes(self, pointer):
        if not (allocation := self._find_allocation(pointer, 1)):
            return runtime.PointerAttributes(-2, 0, pointer, runtime.memoryTypeUnregistered)
        memory_type = runtime.memoryTypeHost if allocation.is_pinned else runtime.memoryTypeDevice
        device_pointer = pointer if allocation.is_pinned or allocation.context == self._thread_state.context else 0
        return runtime.PointerAttributes(
            self._contexts[allocation.context], device_pointer, pointer * allocation.is_pinned, memory_type
        )

    @_emulate_runtime_call()
    def memsetAsync(self, pointer, value, size, stream):
        self._check_condition(self._find_allocation(pointer, size), INVALID_VALUE)
        self.enqueue_work(stream, partial(ctypes.memset, pointer, value, size))

    @_emulate_runtime_call()
    def memcpyAsync(self, destination, source, size, direction, stream):
        to_device = {runtime.memcpyHostToDevice: True, runtime.memcpyDeviceToHost: False}[direction]
        device_pointer, host_pointer = (destination, source) if to_device else (source, destination)
        self._check_condition(
            (allocation := self._find_allocation(device_pointer, size)) and not allocation.is_pinned, INVALID_VALUE
        )
        self.copies.append(("upload" if to_device else "download", size))
        if allocation := self._find_allocation(host_pointer, 1):
            self._check_condition(allocation.is_pinned and self._find_allocation(host_pointer, size), INVALID_VALUE)
        elif to_device:
            source = ctypes.string_at(source, size)  # the driver stages pageable memory before it returns
        self.enqueue_work(stream, partial(ctypes.memmove, destination, source, size))

    @_emulate_runtime_call()
    def streamCreateWithFlags(self, flags):
        return self._register_handle(
            self._streams, _Stream(self._thread_state.context, not flags & runtime.streamNonBlocking)
        )

    @_emulate_runtime_call()
    def streamDestroy(self, stream):
        assert not self._get_stream(stream).queue, f"stream {stream:#x} was destroyed with queued work"
        del self._streams[stream]

    @_emulate_runtime_call(synchronizes=True)
    def streamSynchronize(self, stream):
        self._execute_until(self._get_sync_points(self._get_stream(stream)))

    @_emulate_runtime_call(synchronizes=True)
    def deviceSynchronize(self):
        self._drain_streams()

    @_emulate_runtime_call()
    def eventCreateWithFlags(self, flags):
        return self._register_handle(self._events, _Event(self._thread_state.context))

    @_emulate_runtime_call()
    def eventDestroy(self, event):
        del self._events[event]

    @_emulate_runtime_call()
    def eventRecord(self, event, stream):
        event_state = self._events[event]
        self._check_condition(event_state.context == self._get_stream(stream).context, INVALID_HANDLE)
        self.enqueue_work(stream, lambda: setattr(event_state, "timestamp", time.perf_counter()))
        event_state.sync_points = self._get_sync_points(self._get_stream(stream))

    @_emulate_runtime_call()
    def streamWaitEvent(self, stream, event):
        self.enqueue_work(stream, partial(self._execute_until, self._events[event].sync_points))

    @_emulate_runtime_call()
    def eventElapsedTime(self, start_handle, end_handle):
        start_event, end_event = self._events[start_handle], self._events[end_handle]
        sync_points = start_event.sync_points + end_event.sync_points
        assert all(stream.dequeued_count >= position for stream, position in sync_points), "an event is not complete"
        return (end_event.timestamp - start_event.timestamp) * 1e3

    @_emulate_runtime_call()
    def streamBeginCapture(self, stream, mode):
        assert mode == runtime.streamCaptureModeThreadLocal
        self._check_condition(stream in self._streams, CAPTURE_UNSUPPORTED)
        self._thread_state.capturing_stream = self._get_stream(stream)
        self._thread_state.capturing_stream.captured_work = []

    @_emulate_runtime_call()
    def streamEndCapture(self, stream):
        stream_state = self._get_stream(stream)
        assert stream_state is self._thread_state.capturing_stream
        work, is_invalidated = stream_state.captured_work, stream_state.is_invalidated
        self._thread_state.capturing_stream, stream_state.captured_work, stream_state.is_invalidated = None, None, False
        self._check_condition(not is_invalidated, CAPTURE_INVALIDATED)
        return self._register_handle(self._graphs, work)

    @_emulate_runtime_call()
    def graphInstantiate(self, graph):
        return self._register_handle(self._graphs, tuple(self._graphs[graph]))

    @_emulate_runtime_call()
    def graphDestroy(self, graph):
        assert isinstance(self._graphs.pop(graph), list)

    @_emulate_runtime_call()
    def graphExecDestroy(self, graph):
        assert isinstance(self._graphs.pop(graph), tuple)

    @_emulate_runtime_call()
    def graphLaunch(self, graph, stream):
        assert isinstance(self._graphs[graph], tuple)
        for work in self._graphs[graph]:
            self.enqueue_work(stream, work)

    def _detach_finalizers(self):
        """Stop later garbage collection from passing this device's handles to the real driver or to another device."""
        for finalizer in list(weakref.finalize._registry):
            owner = getattr((finalizer.peek() or [None] * 2)[1], "__self__", None)
            if isinstance(owner, Context) and owner.handle in self._contexts:
                finalizer.detach()

    def _check_condition(self, condition, status):
        if not condition:
            raise runtime.CUDARuntimeError(status)

    def _register_handle(self, table, value):
        table[handle := next(_HANDLES)] = value
        return handle

    def _get_stream(self, handle):
        context = self._thread_state.context
        self._check_condition(context, NO_CONTEXT)
        stream = self._legacy_streams[context] if handle in (0, runtime.streamLegacy) else self._streams.get(handle)
        self._check_condition(stream and stream.context == context, INVALID_HANDLE)
        return stream

    def _get_sync_points(self, stream):
        """Return (stream, position) pairs to wait for. The legacy stream includes its context's blocking streams."""
        candidates = self._streams.values() if stream is self._legacy_streams[stream.context] else []
        blocking_streams = [
            candidate for candidate in candidates if candidate.is_blocking and candidate.context == stream.context
        ]
        return [(dependency, dependency.end_position) for dependency in [*blocking_streams, stream]]

    def _execute_until(self, sync_points):
        was_on_device, self._thread_state.is_on_device = self._thread_state.is_on_device, True
        try:
            for stream, position in sync_points:
                while stream.dequeued_count < position and not self.fault_status:
                    stream.dequeued_count += 1
                    stream.queue.pop(0)()
        finally:
            self._thread_state.is_on_device = was_on_device
        self._check_condition(not self.fault_status, self.fault_status)

    def _drain_streams(self):
        self._execute_until(
            [(stream, stream.end_position) for stream in [*self._legacy_streams.values(), *self._streams.values()]]
        )

    def _allocate_memory(self, size, is_pinned):
        self._check_condition(size < 1 << 31, OUT_OF_MEMORY)
        storage = np.full(size + 3 * _GUARD_BYTES, _POISON_BYTE, np.uint8)
        pointer = (storage.ctypes.data // _GUARD_BYTES + 2) * _GUARD_BYTES
        self._allocations[pointer] = _Allocation(storage, pointer, size, is_pinned, self._thread_state.context)
        return pointer

    def _free_memory(self, pointer, is_pinned):
        self._check_condition(
            pointer in self._allocations and self._allocations[pointer].is_pinned == is_pinned, INVALID_VALUE
        )
        allocation = self._allocations.pop(pointer)
        guards = np.concatenate(
            [allocation.storage[: allocation.offset], allocation.storage[allocation.offset + allocation.size :]]
        )
        assert (guards == _POISON_BYTE).all(), f"out-of-bounds write next to the allocation at {pointer:#x}"
        allocation.storage.fill(_POISON_BYTE)
        # Keep the storage alive, so that a use after free reads poison bytes instead of crashing.
        self._freed_allocations = [*self._freed_allocations[-31:], allocation]

    def _find_allocation(self, pointer, size):
        for allocation in list(self._allocations.values()):
            if 0 <= pointer - allocation.pointer <= allocation.size - size:
                return allocation
        return None
