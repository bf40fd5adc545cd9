"""A watched directory, to which a camera or its FTP server writes image files."""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from flawline.errors import ConfigError, FrameError
from flawline.images import is_image_name, read_image
from flawline.line.core.part import Cause, Part
from flawline.line.monitoring.alarms import Alarm, logger
from flawline.line.settings import Megabytes, Milliseconds, StationSettings
from flawline.line.sources.base import POLL_TIMEOUT_SECONDS, FrameSource, SourceSettings
from flawline.line.station import Station
from flawline.line.storage.file_retention import FileRetention, move_to_directory

UNMATCHED_DIRECTORY_NAME = "unmatched"
MAX_TRIGGER_LAG_SECONDS = 0.05  # the PLC's trigger may follow the file, if one sensor triggers both camera and PLC
DISK_CHECK_INTERVAL_SECONDS = 1.0
UNREADABLE_TIMEOUT_SECONDS = 10.0  # an unreadable file that is unchanged for this long is a fault


class DirectorySettings(SourceSettings):
    path: Path
    settle_ms: Milliseconds = 100
    delete: bool = Field(False, strict=True)
    quota_mb: Megabytes | None = None

    @model_validator(mode="after")
    def _check_retention_keys(self) -> Self:
        if self.delete and self.quota_mb:
            raise ValueError("delete and quota_mb are mutually exclusive; remove one of them")
        return self

    def create_source(self, station: Station, is_triggered: bool) -> FrameSource:
        return DirectorySource(station, self, is_triggered)

    def check_plc_compatibility(self, station_settings: StationSettings) -> None:
        if self.settle_ms >= station_settings.deadline_ms:
            raise ValueError("folder.settle_ms: must be less than deadline_ms, or every part would be late")


SETTINGS_CLASS = DirectorySettings


@dataclass
class _FileState:
    version: tuple[int, int, int]  # inode, size and modification time
    first_seen_time: float
    is_preexisting: bool  # the file existed before the source connected
    is_unreadable: bool = False


class DirectorySource(FrameSource):
    """Moves each file before pushing it, so that none is inspected twice, even across a restart.

    With triggers, the last number in a file's name is the part id.
    """

    def __init__(self, station: Station, settings: DirectorySettings, is_triggered: bool) -> None:
        super().__init__(station, is_triggered)
        self._directory = settings.path
        self._settle_seconds = settings.settle_ms / 1000
        self._retention = FileRetention(settings.path, settings.delete, settings.quota_mb)
        self._file_states: dict[str, _FileState] = {}
        self._pending_parts: dict[int, Part] = {}
        self._next_disk_check_time = 0.0

    def open_input(self) -> None:
        try:
            self._retention.prepare_directories()
        except OSError as error:
            raise ConfigError(
                str(error.strerror), path=self._directory, hint="set folder.path to a writable directory"
            ) from error
        self._file_states.clear()
        self._scan_directory(is_first_scan=True)

    def stop_thread(self) -> None:
        super().stop_thread()
        self._retention.apply_policy()

    def poll_frames(self) -> None:
        self._retention.apply_policy()
        parts = [*self._pending_parts.values(), *self.pop_requests(POLL_TIMEOUT_SECONDS)]
        self._pending_parts = {part.id: part for part in parts if part.outcome is None}
        self._scan_directory(is_first_scan=False)
        now = time.monotonic()
        if now > self._next_disk_check_time:
            self._next_disk_check_time = now + DISK_CHECK_INTERVAL_SECONDS
            self.station.alarms.update_alarm(Alarm.DISK, self._retention.describe_low_disk_space())
        for name, state in sorted(self._file_states.items(), key=lambda item: (item[1].version[2], item[0])):
            if self.stopping.is_set() or self.station.failure:  # leaves the remaining files for a working station
                return
            age = now - state.first_seen_time
            min_age = UNREADABLE_TIMEOUT_SECONDS if state.is_unreadable else self._settle_seconds
            if age < min_age or _is_being_written(self._directory / name):
                continue
            with suppress(FileNotFoundError):
                if self.is_triggered:
                    self._match_file_to_part(name, state, age)
                else:
                    self._push_file(name, state, None)

    def _match_file_to_part(self, name: str, state: _FileState, age: float) -> None:
        part = self._pending_parts.get(_parse_part_id(name))
        if not part or self._is_before_trigger(state, part):
            if part or state.is_preexisting or age > self.station.settings.deadline:
                logger.warning("%s: matches no pending part; moved to %s", name, UNMATCHED_DIRECTORY_NAME)
                move_to_directory(self._directory / UNMATCHED_DIRECTORY_NAME, self._directory / name)
            return
        matching_names = sorted(
            other_name
            for other_name, other_state in self._file_states.items()
            if _parse_part_id(other_name) == part.id and not self._is_before_trigger(other_state, part)
        )
        if len(matching_names) > 1:
            del self._pending_parts[part.id]
            self.station.fault(
                f"multiple files have part id {part.id}: {', '.join(matching_names)}; use one station per camera",
                part,
                cause=Cause.BAD_FRAME,
            )
        else:
            self._push_file(name, state, part)

    def _is_before_trigger(self, state: _FileState, part: Part) -> bool:
        """A camera whose counter is ahead of the PLC's names each image with the next part's id."""
        return state.is_preexisting or state.first_seen_time + MAX_TRIGGER_LAG_SECONDS < part.trigger_time

    def _scan_directory(self, is_first_scan: bool) -> None:
        now = time.monotonic()
        file_states = {}
        with os.scandir(self._directory) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if is_image_name(Path(entry.name)) and entry.is_file():
                        version, state = _get_file_version(entry.stat()), self._file_states.get(entry.name)
                        file_states[entry.name] = (
                            state if state and state.version == version else _FileState(version, now, is_first_scan)
                        )
        self._file_states = file_states

    def _push_file(self, name: str, state: _FileState, part: Part | None) -> None:
        frame: np.ndarray | FrameError
        try:
            frame = read_image(self._directory / name)
        except FrameError as error:
            if not state.is_unreadable:  # the writer may only have paused
                state.is_unreadable = True
                return
            frame = error
        if _get_file_version((self._directory / name).stat()) != state.version:
            return
        processed_path = move_to_directory(self._retention.directory, self._directory / name)
        if part:
            del self._pending_parts[part.id]
        if isinstance(frame, FrameError):
            self.station.fault(frame, part, cause=Cause.BAD_FRAME, source=name)
            return
        part = self.station.push(frame, part, source=name, copy=False)
        self._retention.track_file(part, processed_path)
        if not self.is_triggered:  # backpressure: a backlog stays on disk instead of being dropped
            part.wait()
            self._retention.apply_policy()


def _get_file_version(stat_result: os.stat_result) -> tuple[int, int, int]:
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns


def _parse_part_id(name: str) -> int:
    numbers = re.findall(r"[0-9]+", Path(name).stem)
    return int(numbers[-1]) if numbers else -1


def _is_being_written(path: Path) -> bool:
    """Linux denies a read lease on a file that is open for writing. Only the owner or CAP_LEASE can request one."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a lease break would send SIGIO, which is fatal
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
