"""Loads a model for the station, and validates it for use on a line."""

from collections.abc import Callable
from pathlib import Path
from statistics import median

from flawline.detector import Detector
from flawline.imaging.frame_stats import measure_frame
from flawline.line.core.model_checks import check_golden_detections
from flawline.line.core.part import ModelInfo
from flawline.line.monitoring.alarms import logger
from flawline.line.settings import DetectorSettings
from flawline.loading import open_model


def load_detector(
    model: str | Path, settings: DetectorSettings, create_detector: Callable[..., Detector]
) -> tuple[Detector, ModelInfo]:
    """Return a detector that finds a defect in the golden frames, and its metadata. The caller must close it."""
    bundle = open_model(model, settings.golden)
    golden, manifest = bundle.golden(), bundle.manifest
    sharpness = median(measure_frame(frame, manifest.full_scale).sharpness for frame in golden.frames)
    if settings.fit == "resize" and manifest.training_frames:
        sharpness = 0  # frames may be much larger than the golden frames, with smaller gradients per pixel
    detector = create_detector(bundle, **settings.get_values(DetectorSettings) | {"golden": None})
    try:
        check_golden_detections(detector, golden, settings.fit, model)
    except BaseException:
        detector.close()
        raise
    logger.info("loaded %s (%.12s) on %s", model, detector.checksum, detector.backend)
    return detector, ModelInfo(detector.manifest, detector.checksum, detector.backend, sharpness)
