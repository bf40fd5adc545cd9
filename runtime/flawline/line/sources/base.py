"""The base of every frame source: its thread, reconnection, and the queue of the PLC's frame requests."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from typing import Self

from flawline.common.config import Settings
from flawline.errors import ConfigError
from flawline.line.core.part import Cause, Part, StationError
from flawline.line.monitoring.alarms import Alarm
from flawline.line.settings import Milliseconds, StationSettings
from flawline.line.station import Station

POLL_TIMEOUT_SECONDS = 0.02  # the maximum time that `poll_frames` blocks when idle
RETRY_INTERVAL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 10.0


class SourceLostError(Exception):
    """A transient failure, after which the source reconnects."""


class SourceSettings(Settings):
    """A source's table in the config file. A key named `path` is resolved relative to that file."""

    @abstractmethod
    def create_source(self, station: Station, is_triggered: bool) -> "FrameSource": ...

    def check_plc_compatibility(self, station_settings: StationSettings) -> None:
        """Raise ValueError, naming the key, if these settings are incompatible with PLC triggers."""


class CameraSettings(SourceSettings):
    """The settings of a source that captures a frame on each PLC trigger."""

    in_view_ms: Milliseconds = 250


class FrameSource(ABC):
    """If `is_triggered`, pushes a frame for each part passed to `request_frame`. Otherwise each frame is a new part.

    A `ConfigError` before the first connection stops the source. After any other error it reconnects.
    """

    def __init__(self, station: Station, is_triggered: bool) -> None:
        self.station = station
        self.is_triggered = is_triggered
        self.error: ConfigError | None = None
        self.finished = threading.Event()
        self.stopping = threading.Event()
        self._requests: queue.SimpleQueue[Part] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_loop, name="flawline-source", daemon=True)

    @abstractmethod
    def open_input(self) -> None: ...

    @abstractmethod
    def poll_frames(self) -> None:
        """Wait briefly for frames, and push them. Set `stopping` at the end of the input."""

    def close_input(self) -> None:  # noqa: B027
        """Release the input. Also called after `open_input` has raised."""

    def stop_thread(self) -> None:
        self.stopping.set()
        self._thread.join(STOP_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        self.station.alarms.set_alarm(Alarm.SOURCE, "connecting", quiet=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_thread()

    def request_frame(self, part: Part) -> None:
        if alarm_message := self.station.alarms.messages().get("source"):
            self.station.fault(f"no frame: {alarm_message}", part)
        elif part.outcome is None:
            self._requests.put(part)

    def pop_requests(self, timeout: float) -> list[Part]:
        """Return the parts that still need a frame, oldest first. Wait up to `timeout` seconds for the first."""
        try:
            parts = [self._requests.get(timeout=timeout)]
        except queue.Empty:
            return []
        parts += [self._requests.get() for _ in range(self._requests.qsize())]
        return [part for part in parts if part.outcome is None]

    def pop_latest_request(self, timeout: float) -> Part | None:
        """Return the newest requested part, and fault the older ones, which have left the field of view."""
        parts = self.pop_requests(timeout)
        for part in parts[:-1]:
            self.station.fault(
                "dropped: the next part was triggered while the camera was busy", part, cause=Cause.DROPPED
            )
        return parts[-1] if parts else None

    def fault_if_out_of_view(self, part: Part, settings: CameraSettings) -> bool:
        """Return True if `part` was faulted. An image of the empty belt or of the next part could be a false pass."""
        delay_ms = (time.monotonic() - part.trigger_time) * 1000
        if delay_ms > settings.in_view_ms:
            self.station.fault(
                f"dropped: the delay from trigger to capture was {delay_ms:.0f} ms, which exceeds in_view_ms",
                part,
                cause=Cause.DROPPED,
            )
        return delay_ms > settings.in_view_ms

    def _run_loop(self) -> None:
        has_connected = False
        while not self.stopping.is_set():
            try:
                try:
                    self.open_input()
                    has_connected = True
                    self.pop_requests(0)  # discarded, because these parts have left the field of view
                    self.station.alarms.clear_alarm(Alarm.SOURCE)
                    while not self.stopping.is_set():
                        self.poll_frames()
                finally:
                    self.close_input()
            except StationError:
                break
            except Exception as error:
                self.station.alarms.set_alarm(Alarm.SOURCE, " ".join(str(error).split()) or repr(error))
                if isinstance(error, ConfigError) and not has_connected:
                    self.error = error
                    break
                self.stopping.wait(RETRY_INTERVAL_SECONDS)
        self.finished.set()
