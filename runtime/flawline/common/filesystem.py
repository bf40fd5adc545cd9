"""Atomic file writes: after a crash, a file has either its old content or its new content."""

import os
import uuid
from pathlib import Path


def make_temporary_sibling_path(path: Path) -> Path:
    """Return an unused hidden path in the same directory, and so on the same file system, as `path`."""
    return path.with_name(f".flawline-{uuid.uuid4().hex[:12]}")


def write_file_atomically(path: Path, content: bytes) -> None:
    temporary_path = make_temporary_sibling_path(path)
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
