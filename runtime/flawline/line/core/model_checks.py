"""Checks that the station adds to those of `Detector`, because defective parts would otherwise pass."""

from pathlib import Path

import numpy as np

from flawline.detector import Detector
from flawline.errors import ModelError
from flawline.imaging.pixel_formats import RawFrame
from flawline.imaging.windows import Fit
from flawline.inference.golden import Golden
from flawline.loading import MAX_GOLDEN_FRAMES
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Decoder


def check_golden_detections(detector: Detector, golden: Golden, fit: Fit | None, model_path: str | Path) -> None:
    """Raise `ModelError` if no golden frame has a detection. Such a model still passes the parity check."""
    manifest = detector.manifest
    if fit == "tile" or manifest.trained_on_tiles:  # the reference logits are for downscaled full frames
        has_detection = any(len(detector(frame).boxes) for frame in golden.frames)
    else:
        has_detection = bool((golden.class_logits >= Decoder(manifest).logit_thresholds).any())
    if not has_detection:
        raise ModelError(
            "the model finds no defect in any golden frame, so it may pass every part",
            path=model_path,
            hint=f"train it longer, lower its thresholds or, for an ONNX file, specify up to {MAX_GOLDEN_FRAMES} "
            "golden images that include defects, and export any bundle of it again",
        )


def describe_undersized_frame(frame: np.ndarray | RawFrame, manifest: Manifest) -> str | None:
    """Return a fault reason if `frame` is too small, as with camera binning or a thumbnail, and otherwise None."""
    height, width = (frame.height, frame.width) if isinstance(frame, RawFrame) else frame.shape[:2]
    profile = manifest.training_frames
    if profile is None or 2 * max(width, height) > max(profile.width[0], profile.height[0]):
        return None
    return (
        f"the frame is {width}x{height}, at most half the minimum training frame size, so small defects are "
        "undetectable; check the camera's resolution, or set fit"
    )
