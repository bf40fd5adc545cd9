"""Imports Ultralytics with downloads, installs and telemetry disabled, and without touching the user's settings."""

import os
import sys
from contextlib import redirect_stdout
from typing import Any

from flawline.common.imports import import_openvino
from flawline.errors import ConfigError, require_extra
from flawline_kernels.cache import get_cache_directory


def prepare_offline_environment() -> dict[str, str]:
    directory = get_cache_directory("bench-settings").resolve()
    if "'" in str(directory):  # Ultralytics strips apostrophes from a model path, then searches online
        raise ConfigError(
            "Ultralytics does not support an apostrophe in a path",
            path=directory.parent,
            hint="set FLAWLINE_CACHE to another directory",
        )
    (directory / "Ultralytics").mkdir(exist_ok=True)
    (directory / "Ultralytics" / "Arial.ttf").touch()  # else the trainer downloads it, even offline; only plots use it
    return {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(directory)}


def import_ultralytics() -> Any:
    """Import Ultralytics, but undo its limit of one thread for PyTorch and for child processes."""
    import_openvino()
    os.environ.update(prepare_offline_environment())
    has_thread_limit = "OMP_NUM_THREADS" in os.environ
    with require_extra("bench"), redirect_stdout(sys.stderr):
        import torch  # noqa: F401
        import ultralytics.utils  # loaded lazily otherwise, and it prints to stdout on first use
    if not has_thread_limit:
        os.environ.pop("OMP_NUM_THREADS", None)
    ultralytics.utils.LOGGER.setLevel("ERROR")
    return ultralytics
