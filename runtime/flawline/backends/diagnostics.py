"""Reports the installed GPU software, the backend that a model would use, and how to enable the GPU backend."""

import platform
from importlib import metadata
from typing import Any

import numpy as np

from flawline.backends.cuda.devices import get_gpu_info, get_gpu_unavailable_reason
from flawline.backends.tensorrt.library import load_tensorrt
from flawline.bundles.bundle import Bundle
from flawline.errors import FlawlineError
from flawline_kernels.errors import KernelError
from flawline_kernels.jit.compiler import load_nvrtc


def collect_diagnostics(bundle: Bundle | None = None) -> dict[str, Any]:
    """Return the report that `flawline doctor --json` prints. With `bundle`, also test its engines."""
    report: dict[str, Any] = dict.fromkeys(("driver", "cuda", "nvrtc", "cupy", "tensorrt"))
    report |= {"python": f"{platform.python_version()} on {platform.machine()}", "gpus": [], "engines": []}
    report |= {name: _get_installed_version(name) for name in ("flawline", "openvino")}
    unavailable_reason = get_gpu_unavailable_reason()
    advice = [unavailable_reason] if unavailable_reason else []
    advice += _add_cuda_info(report, is_gpu_available=unavailable_reason is None)
    try:
        report["tensorrt"] = str(load_tensorrt())
    except FlawlineError as error:
        advice.append(str(error))
    backend = "cpu" if unavailable_reason or (bundle and not bundle.engines) else "none" if advice else "cuda"
    if bundle:
        report["engines"] = [
            f"{record.file}: {record.package} {record.version}, {record.plugin_layers} plugin layers, "
            f"for {', '.join(record.gpus) or 'any RTX GPU'}"
            for record in bundle.engines
        ]
        if not bundle.engines:
            advice.append(f"{bundle.path} has no TensorRT engine; run `flawline build`")
        elif backend == "cuda" and (engine_error := _find_engine_error(bundle)):
            backend, advice = "none", [str(engine_error)]
    elif backend == "none":
        backend = "cpu"  # a bundle built with this installation can't contain an engine
    return report | {"backend": backend, "advice": advice}


def _get_installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _add_cuda_info(report: dict[str, Any], is_gpu_available: bool) -> list[str]:
    """Add the CUDA library versions and the GPUs to `report`. Return any NVRTC or kernel error messages."""
    try:
        import cupy
        from cupy.cuda import runtime
    except ImportError:
        return []
    report["cupy"] = cupy.__version__
    try:
        if driver_version := runtime.driverGetVersion():
            report["driver"] = f"for CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
        runtime_version = runtime.runtimeGetVersion()
        report["cuda"] = f"{runtime_version // 1000}.{runtime_version % 1000 // 10}"
        for gpu in map(get_gpu_info, range(runtime.getDeviceCount())):
            report["gpus"].append(vars(gpu) | {"architecture": gpu.architecture})
    except runtime.CUDARuntimeError:
        pass  # `get_gpu_unavailable_reason` reports the cause
    try:
        report["nvrtc"] = "{}.{}".format(*load_nvrtc().getVersion())
        if is_gpu_available:
            from flawline.backends.cuda.resources import Context
            from flawline_kernels.ops.preprocess import PreprocessKernel

            with Context(0).make_current():
                PreprocessKernel(np.dtype(np.float16), 1)
    except (KernelError, FlawlineError) as error:
        return [str(error)]
    return []


def _find_engine_error(bundle: Bundle) -> FlawlineError | None:
    """Open the GPU backend, since metadata can't show whether an engine loads and passes the parity check."""
    from flawline.backends.factory import open_backend

    try:
        open_backend(bundle, "cuda").close()
    except FlawlineError as error:
        return error
    return None
