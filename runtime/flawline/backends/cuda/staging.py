"""Makes frames accessible to the preprocess kernel, with the minimum number of copies for their memory type."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cupy.cuda import runtime

from flawline.backends.cuda.arrays import DeviceArray
from flawline.backends.cuda.resources import Context, DeviceMemory, PinnedMemory
from flawline.inference.backend import Job

_INITIAL_CAPACITY_BYTES = 8 << 20  # enough for most cameras, so that their first frames need no allocation
_ALIGNMENT = 256
_CHUNK_BYTES = 1 << 20  # each chunk of a frame is uploaded while the next is copied into pinned memory


class PinnedAllocator:
    """Allocates pinned arrays, and tracks their address ranges to recognize them and their views as frames."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sizes: dict[int, int] = {}  # in bytes, by start address

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        with self._context.make_current():
            memory = PinnedMemory(self._context, max(size, 1))
        self._sizes[memory.pointer] = size
        weakref.finalize(memory, self._sizes.pop, memory.pointer)  # registered last, so it runs before the free
        array = np.ndarray(shape, dtype, np.asarray(memory))
        array.fill(0)
        return array

    def contains_address(self, address: int) -> bool:
        return address in self._sizes or any(0 <= address - start < size for start, size in self._sizes.copy().items())


class StagingBuffer:
    """One slot's buffer for host frames. An integrated GPU reads pinned memory directly, so it needs no upload."""

    def __init__(self, context: Context, allocator: PinnedAllocator, stream: int, is_integrated: bool) -> None:
        self._context, self._allocator, self._stream, self._is_integrated = context, allocator, stream, is_integrated
        self._allocate_memory(_INITIAL_CAPACITY_BYTES)

    def stage_frames(self, jobs: Sequence[Job]) -> list[tuple[int, tuple[int, ...]]]:
        """Enqueue the uploads on the slot's stream, which must be idle.

        Returns the device pointer to each frame's first element, and its strides in bytes on the device. The only host
        frames that are still read after the call are those from the allocator.
        """
        transfers: list[tuple[np.ndarray, int, _TransferPlan, int] | None] = []
        total_bytes = 0
        for job in jobs:
            array = job.frame.data
            if isinstance(array, DeviceArray):
                transfers.append(None)
                continue
            address = array.ctypes.data
            plan = _plan_transfer(array.shape, array.strides, array.itemsize, self._allocator.contains_address(address))
            transfers.append((array, address, plan, total_bytes))
            total_bytes += plan.aligned_size
        if total_bytes > self._pinned_memory.size:
            self.close()
            self._allocate_memory(total_bytes + total_bytes // 4)
        return [
            self._upload_frame(*transfer) if transfer else (job.frame.data.pointer, job.frame.data.strides)
            for job, transfer in zip(jobs, transfers, strict=True)
        ]

    def close(self) -> None:
        self._pinned_memory.free()
        if self._device_memory:
            self._device_memory.free()

    def _allocate_memory(self, size: int) -> None:
        self._pinned_memory = PinnedMemory(self._context, size)
        self._device_memory = None if self._is_integrated else DeviceMemory(self._context, size)

    def _upload_frame(
        self, array: np.ndarray, address: int, plan: "_TransferPlan", offset: int
    ) -> tuple[int, tuple[int, ...]]:
        is_pinned, needs_gather, first_element_offset, size, _ = plan
        host_pointer, strides = self._pinned_memory.pointer + offset, array.strides
        if needs_gather:
            contiguous_array = np.ndarray(array.shape, array.dtype, np.asarray(self._pinned_memory), offset)
            np.copyto(contiguous_array, array)
            strides = contiguous_array.strides
        elif is_pinned:
            host_pointer = address - first_element_offset
        device_pointer = self._device_memory.pointer + offset if self._device_memory else host_pointer
        chunk_bytes = size if is_pinned or needs_gather else _CHUNK_BYTES
        for start in range(0, size, chunk_bytes):
            byte_count = min(chunk_bytes, size - start)
            if not (is_pinned or needs_gather):
                ctypes.memmove(host_pointer + start, address - first_element_offset + start, byte_count)
            if self._device_memory:
                runtime.memcpyAsync(
                    device_pointer + start, host_pointer + start, byte_count, runtime.memcpyHostToDevice, self._stream
                )
        return device_pointer + first_element_offset, strides


class _TransferPlan(NamedTuple):
    is_pinned: bool  # the frame is already in pinned memory
    needs_gather: bool  # the frame is first copied into a contiguous array
    first_element_offset: int  # in bytes, from the lowest uploaded address
    size: int  # bytes to upload
    aligned_size: int


@lru_cache(64)
def _plan_transfer(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, is_pinned: bool) -> _TransferPlan:
    """Plan to copy an array's entire address range unchanged, since the kernel supports arbitrary strides.

    Only an array that uses less than half of its range, such as a narrow crop, is gathered first.
    """
    extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    span, contiguous_size = sum(map(abs, extents)) + itemsize, math.prod(shape) * itemsize
    needs_gather = span > 2 * contiguous_size and not is_pinned
    offset, size = (0, contiguous_size) if needs_gather else (-sum(extent for extent in extents if extent < 0), span)
    return _TransferPlan(is_pinned, needs_gather, offset, size, -(-size // _ALIGNMENT) * _ALIGNMENT)
