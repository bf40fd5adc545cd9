"""The station's settings: its keyword arguments, and the top-level keys of the config file."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from flawline.common.config import Settings, check_settings, read_toml
from flawline.imaging.windows import Fit
from flawline.line.core.id_sequence import MAX_PART_ID
from flawline.result import Verdict
from flawline.tasks.detection.rules import Rules

Milliseconds = Annotated[float, Field(gt=0, le=3_600_000, strict=True)]
Megabytes = Annotated[float, Field(gt=0, le=1e9, strict=True)]
NonEmptyString = Annotated[str, Field(min_length=1)]


def _load_if_path(value: Any) -> Any:
    return read_toml(Path(value)) if isinstance(value, str | os.PathLike) else value


class DetectorSettings(Settings):
    """The arguments of `Detector`."""

    device: str = "auto"
    fit: Fit | None = None
    rules: Annotated[Rules | None, BeforeValidator(_load_if_path)] = None
    golden: Path | None = None
    threads: int | None = Field(None, ge=1, strict=True)

    def get_values(self, settings_class: type[Settings]) -> dict[str, Any]:
        """Return the values of the fields that `settings_class` declares."""
        return {name: getattr(self, name) for name in settings_class.model_fields}


class RecordSettings(Settings):
    folder: Path
    images: tuple[Verdict, ...] = (Verdict.REJECT,)
    quota_mb: Megabytes = 1000


class StationSettings(DetectorSettings):
    deadline_ms: Milliseconds = 1000
    hang_timeout_ms: Milliseconds | None = None
    queue_size: int = Field(16, ge=1, le=1000, strict=True)
    repeat_window: int = Field(10_000, ge=1, le=1_000_000, strict=True)
    first_id: int = Field(0, ge=0, le=1, strict=True)
    last_id: int | None = Field(None, ge=7, le=MAX_PART_ID, strict=True)
    records: RecordSettings | None = None

    @property
    def deadline(self) -> float:
        """In seconds, like `hang_timeout`."""
        return self.deadline_ms / 1000

    @property
    def hang_timeout(self) -> float:
        return (self.hang_timeout_ms or max(5000, 2 * self.deadline_ms)) / 1000

    def replace_detector_settings(self, changes: dict[str, Any]) -> Self:
        detector_settings = check_settings(DetectorSettings, {**self.get_values(DetectorSettings), **changes}, "reload")
        return self.model_copy(update=detector_settings.get_values(DetectorSettings))
