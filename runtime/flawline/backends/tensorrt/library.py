"""Imports TensorRT if it is installed, and TensorRT-RTX otherwise."""

import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from flawline.backends.tensorrt.rtx_1_7_library_alias import load_library_alias
from flawline.errors import BackendError, MissingExtraError
from flawline_kernels.cache import CacheEntry

_MIN_VERSIONS = {"tensorrt": (10, 3), "tensorrt_rtx": (1, 7)}  # TensorRT-RTX has no plugins before 1.7
_python_logger = logging.getLogger("flawline.tensorrt")


@dataclass
class TensorRTLog:
    """The messages that TensorRT logged during a `with` block. It reports most failures only through its logger."""

    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def cause(self) -> str:
        """The first error, on one line. Later errors are consequences of it."""
        return " ".join(self.errors[0].split()) if self.errors else "TensorRT logged no error"


class TensorRT:
    """The installed TensorRT package and its logger, since TensorRT allows only one logger per process."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.api: Any = importlib.import_module(package)
        self.version: str = self.api.__version__
        self.is_rtx = package == "tensorrt_rtx"
        self._log_lock = threading.RLock()
        self._active_logs: list[TensorRTLog] = []
        self.logger = self._create_logger()

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    def get_cache_entry(self, key: str | bytes) -> CacheEntry:
        """Return the entry for data that only this TensorRT version can read."""
        return CacheEntry("tensorrt", [self.package, self.version, key], packages=())

    @contextmanager
    def capture_log(self) -> Iterator[TensorRTLog]:
        """Collect log messages. This holds a lock, since a message doesn't identify the call that produced it."""
        with self._log_lock:
            self._active_logs.append(log := TensorRTLog())
            try:
                yield log
            finally:
                self._active_logs.pop()

    def _create_logger(self) -> Any:
        api, active_logs = self.api, self._active_logs

        class Logger(api.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                _python_logger.debug(message)
                for log in active_logs:
                    log.lines.append(message)
                    if int(severity) <= int(api.ILogger.ERROR):
                        log.errors.append(message)

        return Logger()


def find_tensorrt_package() -> str | None:
    """Return "tensorrt" or "tensorrt_rtx" without importing it, or None if neither is installed."""
    return next((package for package in _MIN_VERSIONS if importlib.util.find_spec(package)), None)


@cache
def load_tensorrt() -> TensorRT:
    """Import TensorRT. This doesn't access a GPU."""
    package = find_tensorrt_package()
    if package is None:
        raise MissingExtraError(
            "TensorRT is not installed", hint='run pip install ".[tensorrt]" or ".[rtx]" in the flawline checkout'
        )
    try:
        tensorrt = TensorRT(package)
    except (ImportError, OSError) as error:
        raise BackendError(f"importing {package} failed ({error})", hint="reinstall or uninstall it") from error
    major, minor = _MIN_VERSIONS[package]
    if tuple(map(int, tensorrt.version.split(".")[:2])) < (major, minor):
        raise BackendError(f"{tensorrt} is not supported", hint=f"upgrade it to {major}.{minor} or later")
    if tensorrt.is_rtx and sys.platform == "linux":
        load_library_alias("libtensorrt_rtx.so.1", "libtensorrt_rtx.so")
    return tensorrt
