"""The detector's result for one frame."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

import numpy as np

from flawline.imaging.frame_stats import FrameStats


class Verdict(StrEnum):
    """The outcome of an inspection. Members compare equal to their string values.

    Attributes:
        PASS: The part has no defect that the rules count.
        REJECT: The part is defective.
        FAULT: The part was not inspected.
    """

    PASS = "pass"
    REJECT = "reject"
    FAULT = "fault"


@dataclass(frozen=True, eq=False)
class Result:
    """The verdict and the N detections of one frame, including detections that the rules allow. It owns its arrays.

    Attributes:
        verdict: `pass`, `reject` or `fault`.
        reason: Why the part did not pass. Empty for a pass.
        boxes: (N, 4) float32: left, top, right and bottom, in frame pixels.
        scores: (N,) float32 from 0 to 1, in descending order.
        class_ids: (N,) int32 indices into `Detector.classes`.
        overflow: True if the frame has more detections than are listed. The verdict is then `fault`.
        stats: The frame's statistics, or None if a fault prevented their measurement.
    """

    verdict: Verdict
    reason: str = ""
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.float32))
    scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    class_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    overflow: bool = False
    stats: FrameStats | None = None

    @classmethod
    def create_fault(cls, reason: str, stats: FrameStats | None = None) -> Self:
        return cls(Verdict.FAULT, reason, stats=stats)

    def detections(self, classes: list[str]) -> list[dict[str, object]]:
        """Convert the detections to JSON-serializable values.

        Args:
            classes: The class names, from `Detector.classes`.

        Returns:
            One dict for each detection, with `box` (left, top, right and bottom in frame pixels, to 2 decimals),
            `score` (to 4 decimals) and `class` (the name).
        """
        return [
            {"box": [round(edge, 2) for edge in box], "score": round(score, 4), "class": classes[class_id]}
            for box, score, class_id in zip(self.boxes.tolist(), self.scores.tolist(), self.class_ids, strict=True)
        ]
