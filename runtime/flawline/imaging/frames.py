"""Frame validation, and the conversion from pixels to the network input.

The network input is `pixel / full_scale`. An array has no bit depth metadata, so it is assumed to have the model's bit
depth and must have the matching dtype. A `RawFrame` declares its own bit depth, which may differ from the model's
unless the model's was inferred.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np

from flawline.errors import FrameError
from flawline.images import MAX_PIXELS
from flawline.imaging.geometry import Size
from flawline.imaging.pixel_formats import (
    PIXEL_FORMATS,
    Layout,
    PixelFormat,
    RawFrame,
    convert_to_grey_or_bgr,
    unpack_samples,
)
from flawline.imaging.windows import Fit, Window, plan_windows
from flawline.manifest import Manifest, compute_full_scale

MIN_FRAME_SIZE = 24  # in pixels: three cells of the detail statistic

_LAYOUTS: dict[tuple[int, ...], Layout] = {(): "mono", (1,): "mono", (3,): "bgr", (4,): "bgra"}
_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_get_format = cache(PixelFormat)


class CorruptFrameError(FrameError):
    """A frame has a supported type and corrupt content. The detector reports a fault instead of raising this."""


@dataclass(eq=False, slots=True)
class Frame:
    """A validated frame, not yet copied or converted."""

    data: Any  # a NumPy array with any strides, or a GPU array wrapped by `Backend.wrap_gpu_array`
    size: Size
    format: PixelFormat
    pitch: int | None = None  # set only for a raw buffer, whose shape and dtype are ignored (flat uint8 on the host)

    def decode_pixels(self) -> np.ndarray:
        """Decode a host frame to grey (H, W) or BGR (H, W, 3), at its own bit depth."""
        samples = self.data if self.pitch is None else unpack_samples(self.data, self.size, self.format, self.pitch)
        return convert_to_grey_or_bgr(samples, self.format)


def is_gpu_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def check_frame(value: Any, manifest: Manifest, wrap_gpu_array: Callable[[Any], Any] | None = None) -> Frame:
    """Validate an array or `RawFrame`. `wrap_gpu_array` returns an object with a `shape` and a NumPy `dtype`."""
    data = value.data if isinstance(value, RawFrame) else value
    is_on_gpu = is_gpu_array(data)
    if is_on_gpu:
        if wrap_gpu_array is None:
            raise FrameError("the frame is on a GPU", hint="copy it to the host")
        data = wrap_gpu_array(data)
    if isinstance(value, RawFrame):
        if is_on_gpu and not data.is_contiguous:
            raise FrameError("RawFrame.data must be one contiguous buffer")
        frame = _check_raw_frame(value, data if is_on_gpu else _view_as_bytes(data))
        if manifest.bit_depth_guessed and frame.format.bits != manifest.bit_depth:
            raise FrameError(
                f"can't rescale a {value.pixel_format} frame, because the model's bit depth of {manifest.bit_depth} "
                "was inferred from its training images",
                hint="train with the camera's --bit-depth",
            )
        return frame
    if not is_on_gpu:
        if not hasattr(data, "__array__"):
            raise FrameError(
                f"frame must be an array or a RawFrame, got {type(data).__name__}",
                hint="read files with flawline.read_image",
            )
        data = np.asarray(data)
    shape = tuple(data.shape)
    if len(shape) < 2 or shape[2:] not in _LAYOUTS:
        raise FrameError(f"frame shape must be HxW, or HxWxC with 1, 3 (BGR) or 4 (BGRA) channels, got {shape}")
    size = _check_size(shape[1], shape[0])
    format = _get_format(_LAYOUTS[shape[2:]], manifest.bit_depth)
    if data.dtype.kind == "f" and not is_on_gpu:
        data = _quantize_floats(data, format)
    elif data.dtype != format.dtype:
        raise FrameError(
            f"frame dtype must be {format.dtype} for this {manifest.bit_depth}-bit model, got {data.dtype}",
            hint="match the camera to the model, or declare the frame's bit depth with flawline.RawFrame",
        )
    return Frame(data, size, format)


def convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert grey or BGR `pixels` to (H, W) for 1 channel, or BGR (H, W, 3). Grey is 0.299 R + 0.587 G + 0.114 B."""
    if (pixels.ndim == 2) == (channels == 1):
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if channels == 1 else cv2.COLOR_GRAY2BGR)


def convert_to_model_pixels(value: Any, manifest: Manifest) -> np.ndarray:
    """Convert any host frame to the model's channels (grey or BGR) and bit depth, for `Letterbox.resize_and_pad`."""
    frame = check_frame(value, manifest)
    return convert_bit_depth(
        convert_channels(frame.decode_pixels(), manifest.channels), frame.format.bits, manifest.bit_depth
    )


def convert_bit_depth(pixels: np.ndarray, bits: int, target_bits: int) -> np.ndarray:
    """Rescale `pixels` from a depth of `bits` to `target_bits`, mapping full scale to full scale."""
    if bits == target_bits:
        return pixels
    gain = compute_full_scale(target_bits) / compute_full_scale(bits)
    return cv2.addWeighted(pixels, gain, pixels, 0, 0, dtype=cv2.CV_8U if target_bits == 8 else cv2.CV_16U)


def convert_to_network_input(letterboxed: np.ndarray, full_scale: int) -> np.ndarray:
    """Convert grey or BGR pixels to the network's (C, H, W) float32 in 0..1, in RGB order."""
    planes = np.atleast_3d(letterboxed)[..., ::-1].transpose(2, 0, 1)
    return np.ascontiguousarray(planes, np.float32) / full_scale


def convert_window_to_tensor(pixels: np.ndarray, window: Window, full_scale: int) -> np.ndarray:
    """Crop, letterbox and scale one window of grey or BGR `pixels`, to (C, H, W) float32 in 0..1 and RGB order."""
    return convert_to_network_input(window.letterbox.resize_and_pad(window.crop_pixels(pixels), full_scale), full_scale)


def convert_frame_to_tensor(frame: Any, manifest: Manifest, fit: Fit = "resize", tile_index: int = 0) -> np.ndarray:
    """Convert any host frame, or one of its tiles, to the network's (1, C, H, W) input. `tile_index` wraps around."""
    pixels = convert_to_model_pixels(frame, manifest)
    windows = plan_windows((pixels.shape[1], pixels.shape[0]), manifest, fit)
    return convert_window_to_tensor(pixels, windows[tile_index % len(windows)], manifest.full_scale)[None]


def _check_size(width: int, height: int) -> Size:
    if min(width, height) < MIN_FRAME_SIZE or width * height > MAX_PIXELS:
        raise FrameError(
            f"frame size must be at least {MIN_FRAME_SIZE}x{MIN_FRAME_SIZE} pixels "
            f"and at most {MAX_PIXELS // 10**6} megapixels, got {width}x{height}"
        )
    return width, height


def _quantize_floats(fractions: np.ndarray, format: PixelFormat) -> np.ndarray:
    min_value, max_value = float(fractions.min()), float(fractions.max())
    if not np.isfinite([min_value, max_value]).all():
        raise CorruptFrameError("the frame contains NaN or infinite values")
    if min_value < 0 or max_value > 1:
        raise FrameError(
            f"{fractions.dtype} frame values range from {min_value:g} to {max_value:g}",
            hint=f"pass floats from 0 to 1, or {format.dtype}",
        )
    return np.rint(np.multiply(fractions, format.full_scale, dtype=np.float32)).astype(format.dtype)


def _view_as_bytes(buffer: Any) -> np.ndarray:
    try:
        return np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise FrameError(f"RawFrame.data must be one contiguous buffer: {error}") from error


def _check_raw_frame(raw: RawFrame, data: Any) -> Frame:
    format = PIXEL_FORMATS.get(raw.pixel_format)
    if format is None:
        raise FrameError(f"pixel_format must be one of {', '.join(PIXEL_FORMATS)}, got {raw.pixel_format!r}")
    if not all(isinstance(value, int | np.integer) for value in (raw.width, raw.height, raw.pitch or 0)):
        raise FrameError(f"width, height and pitch must be integers, got {raw.width, raw.height, raw.pitch}")
    width, height = _check_size(int(raw.width), int(raw.height))
    if format.packing and width % 2 and raw.pitch is None:
        raise FrameError(
            f"{raw.pixel_format} rows of odd width {width} may start mid-byte",
            hint="specify pitch if rows are byte-aligned",
        )
    row_bytes = format.compute_row_bytes(width)
    pitch = row_bytes if raw.pitch is None else int(raw.pitch)
    if pitch < row_bytes:
        raise FrameError(f"pitch must be at least {row_bytes} bytes for {width} {raw.pixel_format} pixels, got {pitch}")
    actual_bytes, expected_bytes = math.prod(data.shape) * data.dtype.itemsize, pitch * (height - 1) + row_bytes
    if actual_bytes < expected_bytes:
        raise CorruptFrameError(
            f"the frame is truncated: {width}x{height} {raw.pixel_format} requires {expected_bytes} bytes, "
            f"got {actual_bytes}"
        )
    if actual_bytes >= pitch * (height + 1):
        raise FrameError(
            f"the buffer has {actual_bytes} bytes, but {width}x{height} {raw.pixel_format} requires {expected_bytes}",
            hint="check width, height, pixel_format and pitch",
        )
    return Frame(data, (width, height), format, pitch)
