"""The launcher of cuda/decode.cuh: candidate selection, then NMS. Results go to each ImageState's result buffer."""

import struct
from typing import NamedTuple

import numpy as np

from flawline_kernels.jit import launcher
from flawline_kernels.ops.preprocess import ELEMENT_TYPES
from flawline_kernels.ops.result_buffer import DETECTION_DTYPE

HEADER = "decode.cuh"

_THREADS, _MAX_BLOCKS = 256, 4096
_SORT_KEY_BYTES = 8
_PARAMS_STRUCT = struct.Struct("=7Q5if")


class DecodeShape(NamedTuple):
    batch_size: int
    anchor_count: int
    class_count: int
    bin_count: int
    max_detections: int
    iou_threshold: float

    @property
    def workspace_bytes(self) -> int:
        return self.batch_size * self.anchor_count * (_SORT_KEY_BYTES + DETECTION_DTYPE.itemsize)


class DecodeBuffers(NamedTuple):
    """Device pointers. DecodeParams in cuda/decode.cuh defines the shapes."""

    box_logits: int
    class_logits: int
    anchor_grid: int
    thresholds: int
    image_states: int
    workspace: int


class DecodeKernels:
    """Decodes head outputs of `dtype`. The constructor compiles and loads both kernels."""

    def __init__(self, dtype: np.dtype, shape: DecodeShape) -> None:
        self._shape = shape
        self._kernel_names = f"flawline::select_candidates<{ELEMENT_TYPES[dtype]}>", "flawline::apply_nms"
        for name in self._kernel_names:
            launcher.load_kernel(HEADER, name)

    def __call__(self, buffers: DecodeBuffers, stream: int) -> None:
        shape, (select_kernel, nms_kernel) = self._shape, self._kernel_names
        total_anchor_count = shape.batch_size * shape.anchor_count
        candidates_pointer = buffers.workspace + total_anchor_count * _SORT_KEY_BYTES
        arguments = [np.void(_PARAMS_STRUCT.pack(*buffers, candidates_pointer, *shape))]
        block_count = min(-(-total_anchor_count // _THREADS), _MAX_BLOCKS)
        launcher.launch_kernel(HEADER, select_kernel, block_count, _THREADS, arguments, stream)
        launcher.launch_kernel(HEADER, nms_kernel, shape.batch_size, _THREADS, arguments, stream)
