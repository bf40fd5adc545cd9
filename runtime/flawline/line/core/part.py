"""A part's state in the station, and its final inspection result."""

import enum
import threading
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

from flawline.errors import FlawlineError
from flawline.manifest import Manifest
from flawline.result import Result, Verdict


class StationError(FlawlineError):
    """The station accepts no more parts: it is closed or has failed."""


class Cause(enum.StrEnum):
    """The cause of a `fault` verdict. The member order determines `code`, so append new members at the end."""

    MISSED_TRIGGER = "missed_trigger"
    OUT_OF_SEQUENCE = "out_of_sequence"
    NO_FRAME = "no_frame"
    DROPPED = "dropped"
    LATE = "late"
    FROZEN = "frozen"
    BAD_FRAME = "bad_frame"
    OVERFLOW = "overflow"
    BACKEND = "backend"
    STOPPING = "stopping"
    PLC_LINK = "plc_link"

    @property
    def code(self) -> int:
        """The value of the Modbus cause register, from 1."""
        return list(Cause).index(self) + 1


@dataclass(frozen=True)
class ModelInfo:
    manifest: Manifest
    checksum: str
    backend: str
    sharpness: float  # the median over the golden frames, or 0 if they are not comparable with the line's frames


@dataclass(frozen=True, eq=False)
class Inspection:
    """The final verdict on a part.

    Attributes:
        part_id: The line's id for the part.
        time: The trigger time, in seconds since the epoch.
        latency: Seconds from the trigger to the verdict.
        result: The verdict, with the boxes, scores and class ids.
        cause: The cause of a fault, or None for a pass or a reject.
        model: The model that inspected the frame or, if none did, the current model.
        source: The label that was pushed with the frame, such as its file name.
    """

    part_id: int
    time: float
    latency: float
    result: Result
    cause: Cause | None
    model: ModelInfo
    source: str

    @property
    def verdict(self) -> Verdict:
        """`pass`, `reject` or `fault`."""
        return self.result.verdict

    @property
    def reason(self) -> str:
        """The explanation of a reject or a fault."""
        return self.result.reason

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable values that `flawline line --json` prints and the records store."""
        return {
            "part": self.part_id,
            "time": datetime.fromtimestamp(self.time, UTC).isoformat(timespec="milliseconds"),
            "verdict": self.verdict.value,
            "cause": self.cause.value if self.cause else None,
            "reason": self.reason,
            "detections": self.result.detections(self.model.manifest.classes),
            "latency_ms": round(self.latency * 1000, 3),
            "source": self.source,
            "model_checksum": self.model.checksum,
            "backend": self.model.backend,
        }


@dataclass(frozen=True)
class Outcome:
    """A provisional verdict, which becomes final if it is delivered by the deadline."""

    result: Result
    cause: Cause | None = None
    model: ModelInfo | None = None  # set if a detector processed the frame

    @classmethod
    def from_fault(cls, cause: Cause, reason: str) -> Self:
        return cls(Result.create_fault(reason), cause)

    def convert_to_fault(self, cause: Cause, reason: str) -> "Outcome":
        """Return a fault that keeps the detections."""
        return Outcome(replace(self.result, verdict=Verdict.FAULT, reason=reason), cause, self.model)


@dataclass(eq=False)
class Part:
    """A triggered part. Only `id` and `wait` are public, and only the station's dispatcher writes the fields.

    Attributes:
        id: The line's id for the part, which may wrap.
    """

    id: int
    serial: int  # counts this station's parts, and never wraps
    trigger_time: float  # this and `due_time` are `time.monotonic()` values
    due_time: float
    is_claimed: bool = False  # the frame was pushed, or was reported lost
    source: str = ""
    frame: Any = field(default=None, repr=False)  # retained until delivery, if it may be stored
    outcome: Outcome | None = None
    inspection: Inspection | None = None
    delivered: threading.Event = field(default_factory=threading.Event, repr=False)

    def wait(self, timeout: float | None = None) -> Inspection:
        """Block until every listener has received the verdict. Don't call this from `on_verdict`.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            The part's `Inspection`.

        Raises:
            TimeoutError: The verdict was not delivered within `timeout`.
        """
        if not self.delivered.wait(timeout) or self.inspection is None:
            raise TimeoutError(f"part {self.id} has no verdict after {timeout} s")
        return self.inspection
