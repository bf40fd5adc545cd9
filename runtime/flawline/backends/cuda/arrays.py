"""Zero-copy access to a caller's GPU array, through DLPack or `__cuda_array_interface__`."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from cupy.cuda import driver, runtime

from flawline.backends.cuda.resources import CUDA_ERRORS, Context, record_event
from flawline.errors import FrameError


@dataclass(frozen=True, eq=False)
class DeviceArray:
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype
    owner: object  # keeps the memory alive

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _compute_contiguous_strides(self.shape, self.dtype), strict=True)
        return all(length == 1 or stride == expected_stride for length, stride, expected_stride in axes)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DLPACK_TYPE_CODES = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def wrap_external_array(array: Any, context: Context, stream: int) -> DeviceArray:
    """Wrap `array` without copying it, and make `stream` wait for the pending work that writes it."""
    if hasattr(array, "__dlpack__"):
        _check_device_index(array.__dlpack_device__()[1], context)
        with context.make_current():
            return _check_memory_access(_wrap_dlpack_array(array, stream), context)
    interface = array.__cuda_array_interface__
    with context.make_current():
        device_array = _check_memory_access(_wrap_array_interface(interface, array), context)
    # PyCUDA specifies no stream even if work is pending. Waiting on the legacy stream covers all of its streams.
    producer_stream = interface.get("stream") or runtime.streamLegacy
    with (
        _get_producer_context(context).make_current(),
        record_event(producer_stream) as ready_event,
        context.make_current(),
    ):
        runtime.streamWaitEvent(stream, ready_event)
    return device_array


def _check_memory_access(array: DeviceArray, context: Context) -> DeviceArray:
    """A kernel that read memory that `context` can't access would invalidate the entire context."""
    if 0 not in array.shape:
        attributes = runtime.pointerGetAttributes(array.pointer)
        if attributes.type == runtime.memoryTypeDevice:
            _check_device_index(attributes.device, context)
        if not attributes.devicePointer:
            raise FrameError(
                "the detector's CUDA context can't access the frame's memory",
                hint="with PyCUDA, import pycuda.autoprimaryctx, or create its context before the detector",
            )
    return array


def _check_device_index(device_index: int, context: Context) -> None:
    if device_index != context.index:
        raise FrameError(
            f"the frame is on cuda:{device_index}, but the detector is on cuda:{context.index}",
            hint="use the same GPU for both",
        )


def _wrap_dlpack_array(array: Any, stream: int) -> DeviceArray:
    """The capsule is never marked as consumed, so its destructor releases the array to the producing library."""
    try:
        capsule = array.__dlpack__(stream=stream)
    except CUDA_ERRORS:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise FrameError(f"exporting the frame through DLPack failed: {error}") from error
    tensor = _get_capsule_pointer(capsule, b"dltensor").contents
    if tensor.code not in _DLPACK_TYPE_CODES or tensor.lanes != 1 or tensor.bits % 8:
        raise FrameError(f"unsupported frame dtype {getattr(array, 'dtype', 'unknown')}", hint="pass uint8 or uint16")
    dtype = np.dtype(f"{_DLPACK_TYPE_CODES[tensor.code]}{tensor.bits // 8}")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        # CuPy 14 divides a negative stride as if it were unsigned. Wrapping the product to int64 restores it.
        strides = tuple(ctypes.c_int64(stride * dtype.itemsize).value for stride in tensor.strides[: tensor.ndim])
    else:
        strides = _compute_contiguous_strides(shape, dtype)
    return DeviceArray(tensor.data + tensor.byte_offset, shape, strides, dtype, capsule)


def _wrap_array_interface(interface: dict[str, Any], owner: object) -> DeviceArray:
    if interface.get("mask") is not None:
        raise FrameError("the frame is a masked array", hint="pass an array without a mask")
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or _compute_contiguous_strides(shape, dtype))
    return DeviceArray(interface["data"][0], shape, strides, dtype, owner)


def _get_producer_context(context: Context) -> Context:
    """An event must be created in its stream's context: the caller's, if the caller has one on this GPU."""
    return context if driver.ctxGetCurrent() in (0, context.handle) else Context(context.index)


def _compute_contiguous_strides(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    strides, stride = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))
