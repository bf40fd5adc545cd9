"""The host-side mirror of the structs in cuda/result_buffer.cuh."""

import struct
from typing import NamedTuple

import numpy as np

IMAGE_STATE_BYTES = 56  # sizeof(ImageState)
DETECTION_DTYPE = np.dtype([("box", np.float32, 4), ("score", np.float32), ("class_id", np.int32)])

_HEADER_STRUCT = struct.Struct("=3Q2I4i")
_EMPTY_HEADER = bytes(_HEADER_STRUCT.size)


class ResultHeader(NamedTuple):
    """The header of a result buffer: the frame's sums, then the status of decoding."""

    pixel_sum: int
    squared_sum: int
    roughness_sum: int
    peak: int
    max_second_difference: int
    sequence: int
    detection_count: int
    overflow: int
    is_finite: int


def get_result_buffer_size(max_detections: int) -> int:
    return _HEADER_STRUCT.size + max_detections * DETECTION_DTYPE.itemsize


def clear_result_header(buffer: memoryview, offset: int) -> None:
    """Zero the header at `offset`. No frame has sequence number 0, so an unwritten result is detectable."""
    buffer[offset : offset + _HEADER_STRUCT.size] = _EMPTY_HEADER


def read_result_header(buffer: memoryview, offset: int) -> ResultHeader:
    return ResultHeader._make(_HEADER_STRUCT.unpack_from(buffer, offset))


def view_detections(buffer: memoryview, offset: int, count: int) -> np.ndarray:
    """Return a zero-copy DETECTION_DTYPE view of the first `count` detections of the result buffer at `offset`."""
    return np.frombuffer(buffer, DETECTION_DTYPE, count, offset + _HEADER_STRUCT.size)
