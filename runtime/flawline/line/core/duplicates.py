"""Copies each frame, and detects duplicates of recent frames."""

import dataclasses
from collections import OrderedDict
from typing import Any

import numpy as np
import xxhash

from flawline.errors import FrameError
from flawline.imaging.frames import is_gpu_array
from flawline.imaging.pixel_formats import RawFrame


def convert_to_host_frame(frame: Any, copy: bool) -> np.ndarray | RawFrame:
    """Return `frame` backed by a numeric NumPy array, or raise `FrameError`."""
    is_raw = isinstance(frame, RawFrame)
    if is_gpu_array(frame.data if is_raw else frame):
        raise FrameError("the frame is on a GPU, but Station requires host memory", hint="use Detector for GPU arrays")
    if not is_raw and not hasattr(frame, "__array__"):
        raise FrameError(f"the frame must be an array or a RawFrame, got {type(frame).__name__}")
    try:
        pixels = np.frombuffer(frame.data, np.uint8) if is_raw else np.asarray(frame)
    except (TypeError, ValueError, BufferError) as error:
        raise FrameError(f"cannot convert the frame to an array: {error}") from error
    if pixels.dtype.kind not in "biuf":
        raise FrameError(f"the frame must have a numeric dtype, got {pixels.dtype}")
    if copy:
        pixels = pixels.copy()
    return dataclasses.replace(frame, data=pixels) if is_raw else pixels


def hash_frame(frame: np.ndarray | RawFrame) -> int:
    """Hash every pixel. Sensor noise alone makes two real exposures differ."""
    pixels = np.ascontiguousarray(frame.data if isinstance(frame, RawFrame) else frame)
    return xxhash.xxh3_128_intdigest(pixels.data)


class RecentFrames:
    """An LRU cache of frame hashes. A stalled camera repeats its last frame, and a stalled driver its ring buffer."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._part_ids: OrderedDict[int, int] = OrderedDict()

    def register_frame_hash(self, frame_hash: int, part_id: int) -> int | None:
        """Store `frame_hash`. Return the id of the first part with the same hash, or None if the hash is new."""
        original_id = self._part_ids.pop(frame_hash, None)
        self._part_ids[frame_hash] = part_id if original_id is None else original_id
        if len(self._part_ids) > self._capacity:
            self._part_ids.popitem(last=False)
        return original_id
