"""Writes records and images in the background, after the verdicts."""

import cv2
from filelock import FileLock, Timeout

from flawline.errors import ConfigError, FrameError
from flawline.imaging.frames import Frame, check_frame
from flawline.line.core.part import Inspection, Part
from flawline.line.monitoring.alarms import Alarm, Alarms
from flawline.line.settings import RecordSettings
from flawline.line.storage import database
from flawline.line.storage.image_store import IMAGE_DIRECTORY_NAME, ImageStore, format_image_name
from flawline.line.storage.writer import BackgroundWriter

MAX_QUEUED_RECORDS = 50_000
MAX_QUEUED_IMAGE_BYTES = 256 << 20

# Compression takes ten times as long, and competes with the detector for a CPU core.
_UNCOMPRESSED_PNG = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)

_Record = tuple[Inspection, str | None, int | None]  # with the image's name and bit depth


class Recorder:
    def __init__(self, settings: RecordSettings, alarms: Alarms) -> None:
        self._settings = settings
        self._alarms = alarms
        self._oversize_message: str | None = None
        directory = settings.folder
        self._lock = FileLock(directory / "station.lock", thread_local=False)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            self._image_store = ImageStore(directory / IMAGE_DIRECTORY_NAME, settings.quota_mb)
            self._connection = database.open_records(directory, write=True)
        except Timeout as error:
            raise ConfigError(
                "locked by another station", path=directory, hint="use a separate records.folder for each station"
            ) from error
        except OSError as error:
            self._lock.release()
            raise ConfigError(
                str(error.strerror), path=directory, hint="set records.folder to a writable directory"
            ) from error
        except ConfigError:
            self._lock.release()
            raise
        self._record_writer = BackgroundWriter("records", self._write_records, MAX_QUEUED_RECORDS, batch_size=500)
        self._image_writer = BackgroundWriter("images", self._write_images, MAX_QUEUED_IMAGE_BYTES, batch_size=1)

    def record_part(self, part: Part, inspection: Inspection) -> None:
        self._record_writer.enqueue_item((inspection, *self._enqueue_image(part, inspection)))

    def update_alarms(self) -> None:
        self._alarms.update_alarm(Alarm.RECORDS, self._record_writer.get_alarm_message())
        self._alarms.update_alarm(Alarm.IMAGES, self._image_writer.get_alarm_message() or self._oversize_message)

    def close(self) -> None:
        if self._record_writer.close():
            self._connection.close()
        self._image_writer.close()
        self.update_alarms()
        self._lock.release()

    def _enqueue_image(self, part: Part, inspection: Inspection) -> tuple[str | None, int | None]:
        """Return the image's name and bit depth, or (None, None) if it won't be stored."""
        if inspection.verdict not in self._settings.images or (pushed_frame := part.frame) is None:
            return None, None
        try:
            frame = check_frame(pushed_frame, inspection.model.manifest)
        except FrameError:  # the record contains the reason
            return None, None
        name = format_image_name(inspection)
        is_queued = self._image_writer.enqueue_item((name, frame), frame.data.nbytes)
        return (name, frame.format.bits) if is_queued else (None, None)

    def _write_records(self, batch: list[_Record]) -> None:
        rows = ({**inspection.as_dict(), "image": name, "image_bits": bits} for inspection, name, bits in batch)
        database.insert_rows(self._connection, rows)

    def _write_images(self, batch: list[tuple[str, Frame]]) -> None:
        for name, frame in batch:
            content = cv2.imencode(".png", frame.decode_pixels(), _UNCOMPRESSED_PNG)[1].tobytes()
            is_stored = self._image_store.store_image(name, content)
            self._oversize_message = None if is_stored else f"{name} alone exceeds records.quota_mb"
