"""Golden frames, and the FP32 reference's results on them."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from flawline.errors import ModelError
from flawline.images import decode_image, encode_image
from flawline.imaging.frames import convert_to_model_pixels
from flawline.inference.backend import HeadOutputs
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import build_anchor_grid, decode_boxes

TOP_ANCHOR_COUNT = 128

_RESULTS_FILE = "golden/reference.npz"
_ARRAY_NAMES = ("class_logits", "anchors", "boxes")


@dataclass(frozen=True, eq=False)
class Golden:
    """The reference outputs are stored before thresholding, so they are valid for any thresholds."""

    DIRECTORY: ClassVar[str] = "golden/"

    frames: list[np.ndarray]  # with the model's channels and bit depth
    class_logits: np.ndarray  # (frames, anchors, classes) float16
    anchors: np.ndarray  # (frames, TOP_ANCHOR_COUNT) int32: the anchors with the highest scores
    boxes: np.ndarray  # (frames, TOP_ANCHOR_COUNT, 4) float32: their boxes, in input pixels

    @classmethod
    def from_reference(
        cls, frames: Sequence[np.ndarray], reference: Callable[[np.ndarray], HeadOutputs], manifest: Manifest
    ) -> Self:
        """Run `reference` on `frames`, and store its outputs."""
        if not len(frames):
            raise ModelError("no golden frames for the parity check", hint="pass a few good and defective frames")
        pixels = [convert_to_model_pixels(frame, manifest) for frame in frames]
        if len(pixels) == 1:  # detecting a stale output requires two different frames
            pixels.append(pixels[0][::-1, ::-1].copy())
        grid = build_anchor_grid(manifest.input_size, manifest.strides)
        results = []
        for frame in pixels:
            box_logits, class_logits = reference(frame)
            expected_shapes = (len(grid), 4 * manifest.box_bins), (len(grid), len(manifest.classes))
            if (box_logits.shape, class_logits.shape) != expected_shapes:
                raise ModelError(
                    f"model output shapes {box_logits.shape, class_logits.shape} do not match the manifest "
                    f"(expected {expected_shapes})",
                    hint="export it again",
                )
            if not (np.isfinite(box_logits).all() and np.isfinite(class_logits).all()):
                raise ModelError("the model's FP32 output contains NaN or infinite values", hint="train it again")
            top_indices = np.argsort(-class_logits.max(1), kind="stable")[:TOP_ANCHOR_COUNT].astype(np.int32)
            boxes = decode_boxes(box_logits[top_indices], grid[top_indices], manifest.box_bins)
            results.append((class_logits.clip(-6e4, 6e4).astype(np.float16), top_indices, boxes))
        return cls(pixels, *map(np.stack, zip(*results, strict=True)))

    def to_files(self) -> dict[str, bytes]:
        """Serialize to a mapping from path in the bundle to file content."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **{name: getattr(self, name) for name in _ARRAY_NAMES})
        images = {self._format_frame_name(index): encode_image(frame) for index, frame in enumerate(self.frames)}
        return images | {_RESULTS_FILE: buffer.getvalue()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], manifest: Manifest, source: Path | str) -> Self:
        """Deserialize the output of `to_files`, and check it against `manifest`. Errors name `source`."""
        try:
            with np.load(io.BytesIO(files[_RESULTS_FILE])) as results:
                class_logits, anchors, boxes = (results[name] for name in _ARRAY_NAMES)
            frames = [decode_image(files[cls._format_frame_name(index)], source) for index in range(len(class_logits))]
        except KeyError as error:
            raise ModelError(f"golden data {error} is missing", path=source, hint="export it again") from error
        expected_shape = len(build_anchor_grid(manifest.input_size, manifest.strides)), len(manifest.classes)
        expected_format = manifest.channels == 3, manifest.bit_depth == 8
        actual_format = frames[0].ndim == 3, frames[0].itemsize == 1
        if class_logits.shape[1:] != expected_shape or actual_format != expected_format:
            raise ModelError("the manifest's input or classes were changed", path=source, hint="export it again")
        return cls(frames, class_logits, anchors, boxes)

    @classmethod
    def _format_frame_name(cls, index: int) -> str:
        return f"{cls.DIRECTORY}{index:03}.png"
