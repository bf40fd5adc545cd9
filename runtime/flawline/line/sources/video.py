"""A video file, stream or capture device, through OpenCV."""

from pathlib import Path
from typing import Self

import cv2
from pydantic import Field, model_validator

from flawline.errors import ConfigError
from flawline.line.monitoring.alarms import logger
from flawline.line.settings import NonEmptyString
from flawline.line.sources.base import POLL_TIMEOUT_SECONDS, CameraSettings, FrameSource, SourceLostError
from flawline.line.station import Station

TIMEOUT_MS = 5000  # for opening and reading a stream


class VideoSettings(CameraSettings):
    path: Path | None = None
    url: NonEmptyString | None = None
    device: int | None = Field(None, ge=0, le=99, strict=True)

    @model_validator(mode="after")
    def _check_input_keys(self) -> Self:
        if [self.path, self.url, self.device].count(None) != 2:
            raise ValueError("specify exactly one of path, url and device")
        return self

    def create_source(self, station: Station, is_triggered: bool) -> FrameSource:
        return VideoSource(station, self, is_triggered)


SETTINGS_CLASS = VideoSettings


class VideoSource(FrameSource):
    """Reads a file at the inspection rate, or one frame per trigger, and stops at the end of the file."""

    def __init__(self, station: Station, settings: VideoSettings, is_triggered: bool) -> None:
        super().__init__(station, is_triggered)
        self._settings = settings
        self._capture = cv2.VideoCapture()
        self._frame_count = 0

    def open_input(self) -> None:
        path, url, device = self._settings.path, self._settings.url, self._settings.device
        if path:
            if not (path.is_file() and self._capture.open(str(path))):
                raise ConfigError("missing, or not a video that OpenCV can read", path=path, hint="check video.path")
        elif url:
            timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
            if not self._capture.open(url, cv2.CAP_FFMPEG, timeouts):
                raise SourceLostError("cannot open the stream at video.url")  # the URL may contain a password
        elif device is not None and not self._capture.open(device):
            raise SourceLostError(f"cannot open capture device {device}")

    def close_input(self) -> None:
        self._capture.release()

    def poll_frames(self) -> None:
        path = self._settings.path
        part = self.pop_latest_request(POLL_TIMEOUT_SECONDS if path else 0) if self.is_triggered else None
        needs_frame = part is not None or not self.is_triggered
        if path and not needs_frame:
            return
        # A live source is read even when no frame is needed, so that stale frames don't accumulate in its buffer.
        succeeded, frame = self._capture.read() if needs_frame else (self._capture.grab(), None)
        if not succeeded:
            if part:
                self.station.fault("no frame: the video has stopped", part)
            if not path:
                raise SourceLostError("the video has stopped")
            if self._frame_count < (expected_count := round(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))):
                # Only a warning, because some containers store an estimated frame count.
                logger.warning(
                    "%s: ended after %d of its %d frames; it may be corrupt", path, self._frame_count, expected_count
                )
            self.stopping.set()
        elif needs_frame:
            if part and not path and self.fault_if_out_of_view(part, self._settings):
                return
            self._frame_count += 1
            pushed_part = self.station.push(frame, part, source=f"frame {self._frame_count}", copy=False)
            if path and not part:
                pushed_part.wait()
