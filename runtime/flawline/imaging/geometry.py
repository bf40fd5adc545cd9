"""Sizes, letterboxing and box overlap. Sizes are (width, height); boxes are xyxy on pixel edges."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from flawline.errors import ConfigError

SIZE_STEP = 32
MAX_INPUT_SIZE = 8192
PAD_LEVEL = 114 / 255

Size = tuple[int, int]


def parse_size(text: str) -> Size:
    """Parse a network input size, written as `640` or `WxH`."""
    match = re.fullmatch(r"(\d+)(?:\s*x\s*(\d+))?", text.strip().lower())
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(SIZE_STEP <= length <= MAX_INPUT_SIZE and length % SIZE_STEP == 0 for length in size):
        raise ConfigError(f"size must be N or WxH, in multiples of {SIZE_STEP} up to {MAX_INPUT_SIZE}, got {text!r}")
    return size


def compute_pad_value(full_scale: int) -> int:
    return round(PAD_LEVEL * full_scale)


@dataclass(frozen=True)
class Letterbox:
    """The transform that resizes a frame to `content_size`, keeping its aspect ratio, and centres it in the input."""

    frame_size: Size
    input_size: Size
    content_size: Size
    left: int
    top: int

    @classmethod
    def from_sizes(cls, frame_size: Size, input_size: Size) -> Self:
        """Return the letterbox with the largest content that fits in `input_size`."""
        scale = min(input_size[0] / frame_size[0], input_size[1] / frame_size[1])
        width, height = max(1, round(frame_size[0] * scale)), max(1, round(frame_size[1] * scale))
        return cls(frame_size, input_size, (width, height), (input_size[0] - width) // 2, (input_size[1] - height) // 2)

    @property
    def scale(self) -> tuple[float, float]:
        return self.content_size[0] / self.frame_size[0], self.content_size[1] / self.frame_size[1]

    def resize_and_pad(self, pixels: np.ndarray, full_scale: int, out: np.ndarray | None = None) -> np.ndarray:
        """Resize bilinearly and pad, keeping the dtype. Write to `out` if it is specified."""
        if out is None:
            out = np.empty((self.input_size[1], self.input_size[0], *pixels.shape[2:]), pixels.dtype)
        out.fill(compute_pad_value(full_scale))
        content_view = out[self.top : self.top + self.content_size[1], self.left : self.left + self.content_size[0]]
        cv2.resize(pixels, self.content_size, dst=content_view, interpolation=cv2.INTER_LINEAR)
        return out

    def map_boxes_to_frame(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (N, 4) `boxes` from input pixels to frame pixels, and clip them to the frame."""
        padding, scale, limit = self._box_transform
        return np.minimum(np.maximum((boxes - padding) / scale, 0), limit).astype(np.float32)

    @cached_property
    def _box_transform(self) -> tuple[np.ndarray, ...]:
        return tuple(np.array(pair * 2, np.float64) for pair in ((self.left, self.top), self.scale, self.frame_size))


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection area of each pair of boxes, with shape (len(first), len(second))."""
    widths = np.minimum(first[:, 2, None], second[:, 2]) - np.maximum(first[:, 0, None], second[:, 0])
    heights = np.minimum(first[:, 3, None], second[:, 3]) - np.maximum(first[:, 1, None], second[:, 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def compute_box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of boxes, with shape (len(first), len(second))."""
    intersections = compute_box_intersections(first, second)
    return intersections / np.maximum(
        compute_box_areas(first)[:, None] + compute_box_areas(second)[None] - intersections, 1e-9
    )
