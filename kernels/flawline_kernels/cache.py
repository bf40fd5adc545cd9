"""The on-disk cache of all five packages. It is in the lowest layer, so that every package can import it."""

import atexit
import hashlib
import importlib.util
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

ALL_PACKAGES = ("flawline_kernels", "flawline", "flawline_train", "flawline_export", "flawline_bench")

_CHECKSUM_BYTES = 4


def get_cache_directory(namespace: str) -> Path:
    """Return a writable directory under `FLAWLINE_CACHE` or the user's cache directory.

    If neither is writable, the directory is a temporary one that is deleted when the process exits.
    """
    if not (root := os.environ.get("FLAWLINE_CACHE")):
        import platformdirs

        root = platformdirs.user_cache_dir("flawline")
    directory = Path(root, namespace).absolute()
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    directory = _create_temporary_root() / namespace
    directory.mkdir(exist_ok=True)
    return directory


class CacheEntry:
    """One file or directory in the cache. The least recently used entries of a namespace are deleted.

    Args:
        namespace: The subdirectory of the cache.
        key: The inputs that determine the entry: bytes, arrays, or values with a stable `repr`.
        packages: The packages whose code creates the entry. Editing or reinstalling one invalidates it.
        max_entries: The number of entries that the namespace keeps.
    """

    def __init__(
        self, namespace: str, key: Iterable[object], packages: Iterable[str] = ALL_PACKAGES, max_entries: int = 32
    ) -> None:
        digest = hashlib.sha256()
        for value in chain(map(_hash_package_files, packages), key):
            if isinstance(value, np.ndarray):
                value = repr((value.shape, value.dtype)).encode() + value.tobytes()
            digest.update(hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).digest())
        self.path = get_cache_directory(namespace) / digest.hexdigest()[:32]
        self._max_entries = max_entries

    def read_bytes(self) -> bytes | None:
        """Return the content, or None if the entry is missing, corrupt or still being written."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _compute_checksum(content):
            return None
        self._prune_namespace()
        return content

    def write_bytes(self, content: bytes) -> None:
        """Store `content`. A write error is ignored, since it only causes a later cache miss."""
        with suppress(OSError):
            self.path.write_bytes(_compute_checksum(content) + content)
        self._prune_namespace()

    def get_or_build_directory(
        self, build: Callable[[Path], object], is_valid: Callable[[Path], bool] = Path.is_dir
    ) -> Path:
        """Return the entry's directory. Unless `is_valid` accepts it, call `build` on an empty directory first."""
        if not is_valid(self.path):
            temporary_directory = self.path.with_name(f".{uuid.uuid4().hex}")
            temporary_directory.mkdir()
            try:
                build(temporary_directory)
                if not is_valid(self.path):  # another process may have built it meanwhile
                    shutil.rmtree(self.path, ignore_errors=True)
                    temporary_directory.rename(self.path)
            except OSError:
                if not is_valid(self.path):
                    raise
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
        self._prune_namespace()
        return self.path

    def _prune_namespace(self) -> None:
        with suppress(OSError):  # other processes prune too
            os.utime(self.path)
            for entry in sorted(self.path.parent.iterdir(), key=os.path.getmtime)[: -self._max_entries]:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


@cache
def _hash_package_files(package: str) -> bytes:
    """Hash the path and modification time of each Python file of `package`, without importing it."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    paths = sorted(Path(spec.origin).parent.rglob("*.py"))
    return hashlib.sha256(repr([(str(path), path.stat().st_mtime_ns) for path in paths]).encode()).digest()


@cache
def _create_temporary_root() -> Path:
    directory = tempfile.mkdtemp(prefix="flawline-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
