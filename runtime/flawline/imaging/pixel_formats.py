"""Camera pixel formats, under their GenICam names, and their decoding on the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import cv2
import numpy as np

from flawline.imaging.geometry import Size
from flawline.manifest import compute_full_scale

Layout = Literal["mono", "bgr", "bgra", "rgb", "rgba", "bayer"]


@dataclass(frozen=True)
class PixelFormat:
    """Unpacked samples of over 8 bits fill the low bits of a little-endian 16-bit word.

    Packed formats store pixels a and b in three bytes, listed from the low bits:
    `12p` is a[0:8], a[8:12] b[0:4], b[4:12]; `12packed` is a[4:12], a[0:4] b[0:4], b[4:12].
    """

    layout: Layout
    bits: int
    packing: Literal["12p", "12packed"] | None = None
    red_position: tuple[int, int] = (0, 0)  # x and y of the red pixel in each 2x2 block of a Bayer mosaic

    @property
    def samples_per_pixel(self) -> int:
        return 1 if self.layout in ("mono", "bayer") else len(self.layout)

    @cached_property
    def full_scale(self) -> int:
        return compute_full_scale(self.bits)

    @cached_property
    def dtype(self) -> np.dtype:
        """The dtype of an unpacked sample."""
        return np.dtype(np.uint8 if self.bits == 8 else np.uint16)

    def compute_row_bytes(self, width: int) -> int:
        return (width * 3 + 1) // 2 if self.packing else width * self.samples_per_pixel * self.dtype.itemsize


_RED_POSITIONS = {"RG": (0, 0), "GR": (1, 0), "GB": (0, 1), "BG": (1, 1)}
_BIT_DEPTHS = (8, 10, 12, 16)

PIXEL_FORMATS: dict[str, PixelFormat] = {
    **{f"Mono{bits}": PixelFormat("mono", bits) for bits in _BIT_DEPTHS},
    "Mono12p": PixelFormat("mono", 12, "12p"),
    "Mono12Packed": PixelFormat("mono", 12, "12packed"),
    **{
        f"Bayer{phase}{bits}": PixelFormat("bayer", bits, red_position=red)
        for phase, red in _RED_POSITIONS.items()
        for bits in _BIT_DEPTHS
    },
    "RGB8": PixelFormat("rgb", 8),
    "BGR8": PixelFormat("bgr", 8),
    "RGBa8": PixelFormat("rgba", 8),
    "BGRa8": PixelFormat("bgra", 8),
}

# OpenCV names a mosaic by its second row's second and third pixels, so its names are GenICam's opposites.
_DEMOSAIC_TO_BGR = {
    (0, 0): cv2.COLOR_BayerBG2BGR,
    (1, 0): cv2.COLOR_BayerGB2BGR,
    (0, 1): cv2.COLOR_BayerGR2BGR,
    (1, 1): cv2.COLOR_BayerRG2BGR,
}
_CONVERT_TO_BGR = {"bgra": cv2.COLOR_BGRA2BGR, "rgb": cv2.COLOR_RGB2BGR, "rgba": cv2.COLOR_RGBA2BGR}


@dataclass(frozen=True, eq=False)
class RawFrame:
    """An undecoded camera buffer. The detector validates it, and raises `FrameError` if it is invalid.

    Attributes:
        data: Bytes, a memoryview, or a contiguous array on the host or the GPU.
        width: The frame's width in pixels.
        height: The frame's height in pixels.
        pixel_format: A GenICam name, such as "Mono8", "Mono12p", "BayerRG12" or "BGR8".
        pitch: The number of bytes from the start of one row to the next, or None if rows are not padded.
    """

    data: Any
    width: int
    height: int
    pixel_format: str
    pitch: int | None = None


def unpack_samples(buffer: np.ndarray, size: Size, format: PixelFormat, pitch: int) -> np.ndarray:
    """Return the samples of a flat uint8 `buffer` as (H, W) or (H, W, C): a view, unless packed or misaligned."""
    width, height = size
    if not format.packing:
        item_size = format.dtype.itemsize
        strides = pitch, format.samples_per_pixel * item_size, item_size
        samples = np.ndarray((height, width, format.samples_per_pixel), format.dtype, buffer, 0, strides)
        return samples.copy() if pitch % item_size else samples  # OpenCV misreads rows that start mid-sample
    rows = np.ndarray((height, format.compute_row_bytes(width)), np.uint8, buffer, 0, (pitch, 1))
    pixels = np.empty((height, width), np.uint16)
    first_byte, middle_byte, last_byte = (rows[:, offset::3].astype(np.uint16) for offset in range(3))
    low_nibble = middle_byte & 15
    pixels[:, 0::2] = first_byte | low_nibble << 8 if format.packing == "12p" else first_byte << 4 | low_nibble
    pixels[:, 1::2] = last_byte << 4 | middle_byte[:, : width // 2] >> 4
    return pixels


def convert_to_grey_or_bgr(samples: np.ndarray, format: PixelFormat) -> np.ndarray:
    """Return grey (H, W) or BGR (H, W, 3). Demosaicing is bilinear, and border pixels replicate their neighbours."""
    if abs(samples.strides[1]) > abs(samples.strides[0]):  # a transposed view, which each later call would copy slowly
        samples = cv2.transpose(samples.swapaxes(0, 1))
    if format.layout == "bayer":
        return cv2.cvtColor(samples, _DEMOSAIC_TO_BGR[format.red_position])
    if format.layout == "bgr" and samples.strides[2] < 0:  # `rgb[..., ::-1]`, which NumPy is slow to copy
        return cv2.cvtColor(samples[..., ::-1], cv2.COLOR_RGB2BGR)
    if format.layout in _CONVERT_TO_BGR:
        return cv2.cvtColor(samples, _CONVERT_TO_BGR[format.layout])
    return samples[..., 0] if samples.shape[2:] == (1,) else samples
