"""Mapping a frame to the network input, as one resized window or as tiles."""

import math
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np

from flawline.errors import ConfigError, FrameError
from flawline.imaging.geometry import Letterbox, Size
from flawline.manifest import Manifest

Fit = Literal["tile", "resize"]

TILE_OVERLAP = 0.2
MAX_RELATIVE_DOWNSCALE = 2  # relative to the downscale factor in training
MAX_ABSOLUTE_DOWNSCALE = 3  # used if the manifest has no `training_frames`


@dataclass(frozen=True)
class Window:
    """The frame region for one forward pass. Its top left is (x, y), and its size is `letterbox.frame_size`."""

    x: int
    y: int
    letterbox: Letterbox

    @classmethod
    def from_full_frame(cls, frame_size: Size, input_size: Size) -> Self:
        return cls(0, 0, Letterbox.from_sizes(frame_size, input_size))

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.letterbox.frame_size[0], self.y + self.letterbox.frame_size[1]

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.box
        return pixels[top:bottom, left:right]

    def map_boxes_to_frame(self, boxes: np.ndarray) -> np.ndarray:
        boxes = self.letterbox.map_boxes_to_frame(boxes)
        return boxes + np.array((self.x, self.y) * 2, np.float32) if self.x or self.y else boxes


def build_tile_grid(frame_size: Size, input_size: Size, scale: float) -> list[Window]:
    """Return equal-sized tiles that cover the frame in row-major order, at `scale` input pixels per frame pixel."""
    (frame_width, frame_height), (input_width, input_height) = frame_size, input_size
    width = min(frame_width, max(1, round(input_width / scale)))
    height = min(frame_height, max(1, round(input_height / scale)))
    content_size = min(input_width, max(1, round(width * scale))), min(input_height, max(1, round(height * scale)))
    padding = (input_width - content_size[0]) // 2, (input_height - content_size[1]) // 2
    letterbox = Letterbox((width, height), input_size, content_size, *padding)
    x_offsets, y_offsets = _compute_tile_offsets(frame_width, width), _compute_tile_offsets(frame_height, height)
    return [Window(x, y, letterbox) for y in y_offsets for x in x_offsets]


def _compute_tile_offsets(frame_length: int, tile_length: int) -> list[int]:
    step_count = math.ceil((frame_length - tile_length) / (tile_length * (1 - TILE_OVERLAP)))
    return [round(step * (frame_length - tile_length) / max(step_count, 1)) for step in range(step_count + 1)]


def check_fit(fit: object) -> None:
    if fit is not None and fit not in get_args(Fit):
        raise ConfigError(f'fit must be "tile" or "resize", got {fit!r}')


def plan_windows(size: Size, manifest: Manifest, fit: Fit | None = None) -> list[Window]:
    """Return a frame's windows. If `fit` is None, use the training mode, and raise if resizing would erase defects."""
    profile = manifest.training_frames
    if fit == "tile" or (fit is None and manifest.trained_on_tiles):
        return build_tile_grid(size, manifest.input_size, profile.scale if profile else 1)
    window = Window.from_full_frame(size, manifest.input_size)
    if fit is None and _is_oversized(size, max(window.letterbox.scale), manifest):
        reference_description = (
            f"the training frames (up to {profile.width[1]}x{profile.height[1]})"
            if profile
            else "the model's input ({}x{})".format(*manifest.input_size)
        )
        raise FrameError(
            f"frame size {size[0]}x{size[1]} is far larger than {reference_description}, "
            "and downscaling would erase small defects",
            hint='use fit="tile" (--fit tile) to inspect it in tiles, or fit="resize" (--fit resize) to downscale it',
        )
    return [window]


def _is_oversized(size: Size, scale: float, manifest: Manifest) -> bool:
    profile = manifest.training_frames
    if profile is None:
        return scale * MAX_ABSOLUTE_DOWNSCALE < 0.999
    max_training_size = max(profile.width[1], profile.height[1])
    return max(size) > max_training_size * MAX_RELATIVE_DOWNSCALE and scale * MAX_RELATIVE_DOWNSCALE < profile.scale
