"""The launcher of cuda/preprocess.cuh, which documents the fields of these records."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flawline_kernels.jit import launcher

HEADER = "preprocess.cuh"
ELEMENT_TYPES = {np.dtype(np.float16): "__half", np.dtype(np.float32): "float"}

_THREADS, _VECTOR_WIDTH = 256, 4
_MAX_BLOCKS = 1024  # saturates the largest GPU; more blocks would add atomic updates of one FrameSums
_LAYOUT_STRUCT = struct.Struct("=3q6i10i2f3fi")
_PARAMS_STRUCT = struct.Struct(f"=Q{_LAYOUT_STRUCT.size}s3Qi4x")


class PixelEncoding(IntEnum):
    MONO = 0
    COLOR = 1
    BAYER = 2
    MONO12P = 3
    MONO12PACKED = 4


class FrameDescriptor(NamedTuple):
    data: int
    row_stride: int
    column_stride: int
    channel_stride: int
    width: int
    height: int
    encoding: PixelEncoding
    is_16_bit: bool
    red_x: int
    red_y: int


class WindowGeometry(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    left: int
    top: int
    content_width: int
    content_height: int
    input_width: int  # a multiple of four
    input_height: int
    step_x: float
    step_y: float


class IntensityScale(NamedTuple):
    gain: float
    full_scale: float
    pad_value: float


class WindowLayout(NamedTuple):
    """The launch arguments that are constant for every frame of one format, size and window."""

    data_offset: int  # from the frame's first element to `FrameDescriptor.data`, in bytes
    packed: bytes
    grid: tuple[int, int, int]


def pack_window_layout(
    frame: FrameDescriptor, geometry: WindowGeometry, intensity: IntensityScale, row_step: int
) -> WindowLayout:
    """`frame.data` is an offset from the frame's first element. A `compute_row_step` of 0 disables frame statistics."""
    pixel_count = max(geometry.input_width * geometry.input_height, frame.width * frame.height // 8 if row_step else 0)
    block_count = min(-(-pixel_count // (_VECTOR_WIDTH * _THREADS)), _MAX_BLOCKS)
    packed = _LAYOUT_STRUCT.pack(*frame[1:], *geometry, *intensity, row_step)
    return WindowLayout(frame.data, packed, (block_count, 1, 1))


class PreprocessKernel:
    """Writes a (channels, height, width) tensor of `dtype`. The constructor compiles and loads the kernel."""

    def __init__(self, dtype: np.dtype, channels: int) -> None:
        name = f"flawline::preprocess_window<{ELEMENT_TYPES[dtype]}, {channels}>"
        self._kernel = launcher.BoundKernel(HEADER, name, [_PARAMS_STRUCT.size])

    def __call__(
        self, frame: int, layout: WindowLayout, image: int, state: int, result: int, sequence: int, stream: int
    ) -> None:
        """Enqueue the kernel. `frame`, `image`, `state` (ImageState) and `result` (its buffer) are device pointers."""
        data_offset, packed, grid = layout
        _PARAMS_STRUCT.pack_into(
            self._kernel.parameters, 0, frame + data_offset, packed, image, state, result, sequence
        )
        self._kernel.launch_grid(grid, (_THREADS, 1, 1), stream)
