"""The plugin ABI shared by ONNX files, engines and both plugin implementations. plugin/layers.h mirrors it in C++.

Engines store these names and fields, so a change to them, a weight layout or a workspace size needs a new VERSION.

Each plugin has one output. Its inputs are the activations, then the weights in the order that `pack_*` returns them.
All are FP16. Weights are kLINEAR. Activations are channels-last, in the format that the `format` field names, except
that an input of fewer than eight channels (the image) is kLINEAR. Each field is one int32, and the serialized form is
the same fields in the same order. The workspace size is the `workspace_bytes` of the layer's shape.

TensorRT-RTX copies a channels-last tensor that passes directly between two plugins. So ADConv's `linear` field
declares such a tensor kLINEAR at both ends, though its bytes stay channels-last: bit 0 the input, bit 1 the output.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from flawline_kernels.errors import KernelError, UnsupportedShapeError

NAMESPACE = "flawline"  # also the ONNX domain
VERSION = "1"
FIELDS = {"ADConv": ("dilation", "format", "linear"), "HAM": ("format",)}

ADCONV_WIDTHS = ((1, 16), (3, 16), (1, 32), (3, 32), (16, 32), (32, 64), (64, 128), (128, 256), (256, 512))
HAM_WIDTHS = (64, 128, 256, 512)
HAM_REDUCTION = 8
HAM_MAX_SPLITS = 256  # the maximum number of partial sums per image
MAX_DILATION = 1024
ALIGNMENT = 16  # of every buffer, in bytes
MAX_ELEMENTS = 2**31 - 2**20  # kernels use 32-bit indices, and the last tile may extend past the tensor


class Format(IntEnum):
    """The tensor format that a plugin declares for channels-last tensors. Both have the same memory layout."""

    HWC8 = 0  # TensorRT
    HWC = 1  # TensorRT-RTX


def is_planar(channels: int) -> bool:
    """Return True if activations with `channels` channels are NCHW, since kHWC8 would pad them to eight."""
    return channels < 8


@dataclass(frozen=True)
class ADConvShape:
    """The shape of SiLU(pointwise(depthwise 3x3(dilated 3x3, stride 2)) + bias). The size is that of the input."""

    batch: int
    in_channels: int
    height: int
    width: int
    out_channels: int
    dilation: int = 3

    def __post_init__(self) -> None:
        if (self.in_channels, self.out_channels) not in ADCONV_WIDTHS:
            supported = ", ".join(f"{in_channels} to {out_channels}" for in_channels, out_channels in ADCONV_WIDTHS)
            raise UnsupportedShapeError(
                f"ADConv has no kernel for {self.in_channels} to {self.out_channels} channels "
                f"(supported: {supported}); build with --plugins none"
            )
        if not 1 <= self.dilation <= MAX_DILATION:
            raise UnsupportedShapeError(f"ADConv dilation must be from 1 to {MAX_DILATION}, got {self.dilation}")
        _check_tensor_size("ADConv", self.input_shape)
        _check_tensor_size("ADConv", self.output_shape)

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.in_channels, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.out_channels, (self.height + 1) // 2, (self.width + 1) // 2

    @property
    def workspace_bytes(self) -> int:
        """The size of the dilated convolution's output, for layers that may use two launches; otherwise 0."""
        return 2 * math.prod(self.output_shape) if self.out_channels >= 64 else 0


@dataclass(frozen=True)
class HAMShape:
    """The shape of X * spatial gate(X) * channel gate(X)."""

    batch: int
    channels: int
    height: int
    width: int

    def __post_init__(self) -> None:
        if self.channels not in HAM_WIDTHS:
            raise UnsupportedShapeError(
                f"HAM has no kernel for {self.channels} channels (supported: {HAM_WIDTHS}); build with --plugins none"
            )
        _check_tensor_size("HAM", self.input_shape)

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.channels, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.input_shape

    @property
    def workspace_bytes(self) -> int:
        """The size of the hidden layer's FP32 partial sums, followed by each pixel's maximum and mean."""
        return 4 * self.batch * (HAM_MAX_SPLITS * self.channels // HAM_REDUCTION + 2 * self.height * self.width)


def _check_tensor_size(layer_name: str, shape: tuple[int, int, int, int]) -> None:
    if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedShapeError(
            f"{layer_name} tensors must have 1 to {MAX_ELEMENTS} elements, got shape {shape}; "
            "change the batch size or the input size"
        )


def check_aligned(layer_name: str, tensors: list[int], workspace: int | None) -> None:
    """Raise KernelError for a null or misaligned pointer, since a device fault invalidates the CUDA context."""
    for pointer in tensors if workspace is None else [*tensors, workspace]:
        if not pointer or pointer % ALIGNMENT:
            raise KernelError(
                f"{layer_name} buffer addresses must be non-null and aligned to {ALIGNMENT} bytes, got {pointer:#x}"
            )


def pack_adconv(
    dilated: np.ndarray, depthwise: np.ndarray, pointwise: np.ndarray, bias: np.ndarray
) -> dict[str, np.ndarray]:
    """Rearrange PyTorch's (out, in, row, column) weights for the kernel, preserving their dtype.

    dilated   (out, K): each filter in (row, column, in) order, then zeros up to K, the next multiple of 16
    depthwise (9, out): taps in (row, column) order
    pointwise (out, out): one filter per row
    bias      (out,)
    """
    channels = len(dilated)
    filters = dilated.transpose(0, 2, 3, 1).reshape(channels, -1)
    return {
        "dilated": np.ascontiguousarray(np.pad(filters, ((0, 0), (0, -filters.shape[1] % 16)))),
        "depthwise": np.ascontiguousarray(depthwise.reshape(channels, 9).T),
        "pointwise": np.ascontiguousarray(pointwise.reshape(channels, channels)),
        "bias": np.ascontiguousarray(bias),
    }


def pack_ham(spatial: np.ndarray, squeeze: np.ndarray, excite: np.ndarray) -> dict[str, np.ndarray]:
    """Rearrange PyTorch's (out, in, row, column) weights for the kernel, preserving their dtype.

    spatial (2, 49): the 7x7 taps on the maximum, then those on the mean
    squeeze (C / 8, C): one filter per row
    excite  (C, C / 8): one filter per row
    """
    channels = len(excite)
    hidden_channels = channels // HAM_REDUCTION
    return {
        "spatial": np.ascontiguousarray(spatial.reshape(2, 49)),
        "squeeze": np.ascontiguousarray(squeeze.reshape(hidden_channels, channels)),
        "excite": np.ascontiguousarray(excite.reshape(channels, hidden_channels)),
    }
