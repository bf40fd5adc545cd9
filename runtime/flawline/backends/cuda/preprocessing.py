"""Builds the preprocess kernel's arguments, and computes frame statistics from the sums that it returns."""

import math

from flawline.imaging.frame_stats import NOISE_LAG, FrameStats, compute_detail_threshold, compute_row_step
from flawline.imaging.frames import Frame
from flawline.imaging.geometry import Size, compute_pad_value
from flawline.imaging.pixel_formats import PixelFormat
from flawline.imaging.windows import Window
from flawline_kernels.ops.preprocess import (
    FrameDescriptor,
    IntensityScale,
    PixelEncoding,
    WindowGeometry,
    WindowLayout,
    pack_window_layout,
)
from flawline_kernels.ops.result_buffer import ResultHeader

_ENCODINGS = {
    "mono": PixelEncoding.MONO,
    "bayer": PixelEncoding.BAYER,
    "12p": PixelEncoding.MONO12P,
    "12packed": PixelEncoding.MONO12PACKED,
}


def build_window_layout(
    full_scale: int,
    pixel_format: PixelFormat,
    size: Size,
    strides: tuple[int, ...],
    pitch: int | None,
    window: Window,
    compute_stats: bool,
) -> WindowLayout:
    """Return the kernel arguments for one window of a frame, for a model whose maximum pixel value is `full_scale`.

    `strides` are in bytes, and are ignored for a raw buffer, which has a `pitch`. With `compute_stats`, the kernel
    also computes the sums over the full frame.
    """
    itemsize = pixel_format.dtype.itemsize
    if pitch is None:
        row_stride, column_stride, channel_stride = *strides[:2], strides[-1]
    else:
        row_stride, column_stride, channel_stride = pitch, pixel_format.samples_per_pixel * itemsize, itemsize
    blue_offset = 0
    if pixel_format.layout in ("rgb", "rgba"):
        blue_offset, channel_stride = 2 * channel_stride, -channel_stride
    encoding = _ENCODINGS.get(pixel_format.packing or pixel_format.layout, PixelEncoding.COLOR)
    source = FrameDescriptor(
        blue_offset,
        row_stride,
        column_stride,
        channel_stride,
        *size,
        encoding,
        itemsize == 2,
        *pixel_format.red_position,
    )
    intensity = IntensityScale(full_scale / pixel_format.full_scale, full_scale, compute_pad_value(full_scale))
    return pack_window_layout(
        source, build_placement(window), intensity, compute_row_step(size[1]) if compute_stats else 0
    )


def build_placement(window: Window) -> WindowGeometry:
    letterbox = window.letterbox
    steps = letterbox.frame_size[0] / letterbox.content_size[0], letterbox.frame_size[1] / letterbox.content_size[1]
    padding = letterbox.left, letterbox.top
    return WindowGeometry(
        window.x, window.y, *letterbox.frame_size, *padding, *letterbox.content_size, *letterbox.input_size, *steps
    )


def compute_frame_stats(sums: ResultHeader, frame: Frame) -> FrameStats:
    """Compute the same statistics as `flawline.imaging.frame_stats.measure_frame`, from the kernel's sums."""
    (width, height), full_scale = frame.size, frame.format.full_scale
    row_count = -(-height // compute_row_step(height))
    pixel_count = row_count * width
    deviation = math.sqrt(max(sums.squared_sum * pixel_count - sums.pixel_sum**2, 0)) / pixel_count
    roughness = sums.roughness_sum / (row_count * (width - NOISE_LAG))
    threshold = compute_detail_threshold(roughness, sums.pixel_sum / pixel_count, deviation, full_scale)
    brightness, has_detail = sums.pixel_sum / pixel_count / full_scale, sums.max_second_difference / 2 > threshold
    return FrameStats(brightness, deviation / full_scale, sums.peak / full_scale, has_detail, roughness / full_scale)
