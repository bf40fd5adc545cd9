"""Moves, retains or deletes a watched directory's files after they have been read."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from flawline.images import is_image_name
from flawline.line.core.part import Part
from flawline.line.storage.quota import Quota
from flawline.result import Verdict

PROCESSED_DIRECTORY_NAME = "taken"
INSPECTED_DIRECTORY_NAME = "inspected"  # inside the processed directory; the quota deletes only from here
MIN_FREE_FRACTION, MIN_FREE_BYTES = 0.1, 10e9  # a disk is nearly full if its free space is below both


def move_to_directory(directory: Path, path: Path) -> Path:
    """Move `path` into `directory`, and return its new path. A name collision adds a suffix, and overwrites nothing."""
    directory.mkdir(exist_ok=True)
    target_path = directory / path.name
    if target_path.exists():
        target_path = target_path.with_stem(f"{target_path.stem[:200]}-{uuid.uuid4().hex[:12]}")
    return path.rename(target_path)


class FileRetention:
    """Deletes only with `delete` or `quota_mb`, and never a fault's file: it may be the part's only image."""

    def __init__(self, watched_directory: Path, delete: bool, quota_mb: float | None) -> None:
        self.directory = watched_directory / PROCESSED_DIRECTORY_NAME
        self._inspected_directory = self.directory / INSPECTED_DIRECTORY_NAME
        self._delete, self._quota_mb = delete, quota_mb
        self._quota: Quota | None = None
        self._pending_paths: dict[Part, Path] = {}

    def prepare_directories(self) -> None:
        self.directory.mkdir(exist_ok=True)
        if self._quota_mb:
            self._inspected_directory.mkdir(exist_ok=True)
            paths = sorted(filter(is_image_name, self._inspected_directory.iterdir()), key=os.path.getmtime)
            self._quota = Quota(self._inspected_directory, paths, self._quota_mb)

    def track_file(self, part: Part, path: Path) -> None:
        if self._delete or self._quota:
            self._pending_paths[part] = path

    def apply_policy(self) -> None:
        """Delete or archive the tracked files whose parts have a verdict."""
        for part in list(self._pending_paths):
            if (
                part.inspection
                and (path := self._pending_paths.pop(part, None))
                and part.inspection.verdict != Verdict.FAULT
            ):
                with suppress(FileNotFoundError):  # another process moved the file
                    self._archive_or_delete_file(path)

    def describe_low_disk_space(self) -> str | None:
        """Return an alarm message, or None. On a full disk the camera can't save files, so parts go uninspected."""
        usage = shutil.disk_usage(self.directory.parent)
        if usage.free >= min(MIN_FREE_FRACTION * usage.total, MIN_FREE_BYTES):
            return None
        hint = "delete files, and set or lower folder.quota_mb"
        return f"{self.directory}: the disk has {usage.free / 1e6:.0f} MB free; {hint}"

    def _archive_or_delete_file(self, path: Path) -> None:
        if self._quota:
            byte_count = path.stat().st_size
            self._quota.evict_files(byte_count)
            self._quota.track_file(move_to_directory(self._inspected_directory, path).name, byte_count)
        else:
            path.unlink()
