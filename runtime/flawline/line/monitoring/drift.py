"""Detects when the frame statistics drift from those of the training frames."""

import statistics
from collections import deque

from flawline.imaging.frame_stats import FrameStats
from flawline.line.core.part import Inspection, ModelInfo, Part

WINDOW_FRAME_COUNT = 50
MIN_FRAME_COUNT = 10


class DriftMonitor:
    """Compares medians over recent frames with the training frames' range, so that one outlier sets no alarm."""

    def __init__(self) -> None:
        self._recent_stats: deque[FrameStats] = deque(maxlen=WINDOW_FRAME_COUNT)

    def add_frame_stats(self, _: Part, inspection: Inspection) -> None:
        if (stats := inspection.result.stats) and stats.has_detail:
            self._recent_stats.append(stats)

    def get_medians(self) -> dict[str, float]:
        recent_stats = self._recent_stats.copy()
        names = ("brightness", "contrast", "sharpness") if len(recent_stats) >= MIN_FRAME_COUNT else ()
        return {name: statistics.median(getattr(stats, name) for stats in recent_stats) for name in names}

    def describe_drift(self, model: ModelInfo) -> str | None:
        """Return an alarm message that names the drifted statistics, or None if there is no drift."""
        if not (medians := self.get_medians()):
            return None
        profile = model.manifest.training_frames
        ranges = {"brightness": profile.brightness, "contrast": profile.contrast} if profile else {}
        messages = [
            f"{name} is {medians[name]:.3f}, outside the training range {minimum:.3f} to {maximum:.3f}"
            for name, (minimum, maximum) in ranges.items()
            if not minimum <= medians[name] <= maximum
        ]
        if medians["sharpness"] < model.sharpness / 2:
            messages.append(
                f"sharpness is {medians['sharpness']:.3f}, below half the golden frames' {model.sharpness:.3f}: "
                "check the focus and the lens"
            )
        return "; ".join(messages) or None
