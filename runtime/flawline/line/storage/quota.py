"""Limits the total size of a set of files in one directory."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path


class Quota:
    """Deletes only tracked files: those in `paths`, which is sorted oldest first, and those passed to `track_file`."""

    def __init__(self, directory: Path, paths: Iterable[Path], quota_mb: float) -> None:
        self.max_bytes = round(quota_mb * 1e6)
        self._directory = directory
        self._files = deque((path.name, path.stat().st_size) for path in paths)
        self._used_bytes = sum(byte_count for _, byte_count in self._files)

    def evict_files(self, required_bytes: int) -> None:
        while self._files and self._used_bytes + required_bytes > self.max_bytes:
            (self._directory / self._files[0][0]).unlink(missing_ok=True)
            self._used_bytes -= self._files.popleft()[1]

    def track_file(self, name: str, byte_count: int) -> None:
        self._files.append((name, byte_count))
        self._used_bytes += byte_count
