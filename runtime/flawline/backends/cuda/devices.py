"""GPU availability and properties. CuPy is imported lazily, so the check is fast when it is not installed."""

import importlib.util
from dataclasses import dataclass

_INSTALL_CUPY_HINT = 'run pip install ".[cu13]" in the flawline checkout, or ".[cu12]" for a CUDA 12 driver'
_MIN_CAPABILITY = (7, 5)


@dataclass(frozen=True)
class GpuInfo:
    """The field names are JSON keys of `flawline doctor --json`."""

    name: str
    capability: tuple[int, int]
    integrated: bool  # shares its memory with the CPU, like a Jetson
    memory: int  # bytes

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"


def get_gpu_unavailable_reason(device_index: int = 0) -> str | None:
    """Return "reason; hint" if GPU `device_index` can't be used, and None if it can."""
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {_INSTALL_CUPY_HINT}"
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        return f"importing CuPy failed ({' '.join(str(error).split())[:200]}); {_INSTALL_CUPY_HINT}"
    try:
        driver_major, runtime_major = runtime.driverGetVersion() // 1000, runtime.runtimeGetVersion() // 1000
    except runtime.CUDARuntimeError:
        driver_major = runtime_major = 0
    if not driver_major:
        return "no NVIDIA driver was found; install one, or start the container with --gpus all"
    if driver_major < runtime_major:
        return (
            f"the driver supports CUDA {driver_major}, but CuPy requires CUDA {runtime_major}; "
            f"update the driver, or {_INSTALL_CUPY_HINT}"
        )
    try:
        device_count = runtime.getDeviceCount()
        if not 0 <= device_index < device_count:
            return f"GPU index {device_index} is out of range; the highest is cuda:{device_count - 1}"
        gpu = get_gpu_info(device_index)
    except runtime.CUDARuntimeError as error:
        return f"CUDA initialization failed ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if gpu.capability < _MIN_CAPABILITY:
        return f"the {gpu.name} has the unsupported architecture {gpu.architecture}; use sm_75 (Turing) or later"
    return None


def get_gpu_info(device_index: int = 0) -> GpuInfo:
    from cupy.cuda import runtime

    properties = runtime.getDeviceProperties(device_index)
    name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
    return GpuInfo(name, capability, bool(properties["integrated"]), properties["totalGlobalMem"])
