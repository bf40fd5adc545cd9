"""The hardware, software versions and background load of a measurement."""

import os
import platform
import time
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from flawline.backends.cuda.devices import get_gpu_info, get_gpu_unavailable_reason
from flawline.common.imports import import_openvino

_PACKAGES = "flawline openvino nncf numpy torch torchvision ultralytics tensorrt tensorrt-rtx pycuda"


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_host() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": count_usable_cores(),
        "python": platform.python_version(),
    }


def describe_machine() -> dict[str, Any]:
    """Return the host's description with the date, processor, GPU and package versions."""
    core, host = import_openvino().Core(), describe_host()
    versions = {"python": host["python"]}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": date.today().isoformat(),
        "system": host["system"],
        "processor": core.get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "cores": host["cores"],
        "arithmetic": core.get_property("CPU", "INFERENCE_PRECISION_HINT").to_string(),
        "gpu": None if get_gpu_unavailable_reason() else get_gpu_info(0).name,
        "versions": versions,
    }


class BackgroundLoadMeter:
    """Measures the CPU load of other processes since its construction."""

    def __init__(self) -> None:
        self._start_time, self._start_cpu_seconds = time.monotonic(), self._read_cpu_seconds()

    def measure_busy_cores(self) -> float | None:
        """Return the mean number of busy cores, or None except on Linux."""
        if self._start_cpu_seconds is None or (cpu_seconds := self._read_cpu_seconds()) is None:
            return None
        return round(max(0, cpu_seconds - self._start_cpu_seconds) / (time.monotonic() - self._start_time), 2)

    @staticmethod
    def _read_cpu_seconds() -> float | None:
        if not (stat_path := Path("/proc/stat")).exists():
            return None
        user, nice, system = map(int, stat_path.read_text().split()[1:4])
        return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
