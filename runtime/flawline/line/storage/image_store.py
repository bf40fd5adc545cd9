"""A directory of part images, with a size quota."""

import re
from datetime import UTC, datetime
from pathlib import Path

from flawline.common.filesystem import write_file_atomically
from flawline.line.core.part import Inspection
from flawline.line.storage.quota import Quota

IMAGE_DIRECTORY_NAME = "images"

_IMAGE_NAME_PATTERN = re.compile(r"\d{8}T\d{6}\.\d{6}Z-part\d+-(pass|reject|fault)\.png")


def format_image_name(inspection: Inspection) -> str:
    """Return a file name that sorts by trigger time."""
    timestamp = datetime.fromtimestamp(inspection.time, UTC)
    return f"{timestamp:%Y%m%dT%H%M%S.%f}Z-part{inspection.part_id}-{inspection.verdict}.png"


def list_stored_images(directory: Path) -> list[Path]:
    """Return the station's images, oldest first. Other files in `directory` must not be counted or deleted."""
    return sorted(path for path in directory.glob("*.png") if _IMAGE_NAME_PATTERN.fullmatch(path.name))


class ImageStore:
    def __init__(self, directory: Path, quota_mb: float) -> None:
        directory.mkdir(exist_ok=True)
        for temporary_path in directory.glob(".flawline-*"):  # left by a crash
            temporary_path.unlink()
        self._directory = directory
        self._quota = Quota(directory, list_stored_images(directory), quota_mb)

    def store_image(self, name: str, content: bytes) -> bool:
        """Evict the oldest images as needed, and write `content`. Return False if it alone exceeds the quota."""
        if len(content) > self._quota.max_bytes:
            return False
        self._directory.mkdir(exist_ok=True)
        self._quota.evict_files(len(content))
        write_file_atomically(self._directory / name, content)
        self._quota.track_file(name, len(content))
        return True
