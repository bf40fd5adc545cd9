"""Compile the kernels with NVRTC, which needs neither a GPU nor nvcc, and cache the binaries."""

import importlib.util
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flawline_kernels.cache import CacheEntry
from flawline_kernels.errors import KernelError

CUDA_SOURCE_DIRECTORY = Path(__file__).parents[1] / "cuda"
MIN_ARCHITECTURE = 75
_INSTALL_HINT = 'run pip install ".[cu13]" or ".[cu12]" in the flawline checkout, to match the CUDA driver'


@dataclass(frozen=True)
class CompiledKernel:
    image: bytes  # a cubin, or PTX for a GPU that is newer than NVRTC
    symbol: str


def compile_kernel(header: str, kernel_name: str, architecture: int) -> CompiledKernel:
    """Compile one kernel of cuda/`header` for a compute capability such as 89, or load it from the cache."""
    sources = [path.read_bytes() for path in sorted(CUDA_SOURCE_DIRECTORY.glob("*.cuh"))]
    key = [header, kernel_name, load_nvrtc().getVersion(), _build_options(architecture), *sources]
    entry = CacheEntry("kernels", key, packages=(), max_entries=256)  # the key covers the sources and options
    if content := entry.read_bytes():
        cached_symbol, image = content.split(b"\n", 1)
        return CompiledKernel(image, cached_symbol.decode())
    image, (symbol,) = compile_module([header], [kernel_name], architecture)
    entry.write_bytes(symbol.encode() + b"\n" + image)
    return CompiledKernel(image, symbol)


def compile_module(headers: Sequence[str], kernel_names: Sequence[str], architecture: int) -> tuple[bytes, list[str]]:
    """Compile `kernel_names` into one image. Return it and their mangled symbols."""
    nvrtc, options = load_nvrtc(), _build_options(architecture)
    program = nvrtc.createProgram("".join(f'#include "{name}"\n' for name in headers), "flawline.cu", (), ())
    try:
        for kernel_name in kernel_names:
            nvrtc.addNameExpression(program, kernel_name)
        nvrtc.compileProgram(program, [*options, f"-I{CUDA_SOURCE_DIRECTORY}"])
        image = nvrtc.getCUBIN(program) if f"-arch=sm_{architecture}" in options else nvrtc.getPTX(program)
        # CuPy strips the last byte of both cubin and PTX, as if it were a null terminator.
        return image + b"\0", [nvrtc.getLoweredName(program, kernel_name) for kernel_name in kernel_names]
    except nvrtc.NVRTCError as error:
        reason = next((line for line in nvrtc.getProgramLog(program).splitlines() if "error" in line), str(error))
        hint = f"; {_INSTALL_HINT}" if "open source file" in reason else ""
        raise KernelError(f"NVRTC can't compile {kernel_names[0]} for sm_{architecture}: {reason}{hint}") from error
    finally:
        nvrtc.destroyProgram(program)


def load_nvrtc() -> Any:
    """Return CuPy's NVRTC binding, or raise KernelError if CuPy or NVRTC is missing."""
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()  # loads the shared library
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise KernelError(f"CuPy or NVRTC failed to load ({reason}); {_INSTALL_HINT}") from error
    return nvrtc


def _build_options(architecture: int) -> list[str]:
    if architecture < MIN_ARCHITECTURE:
        raise KernelError(
            f"compute capability must be at least {MIN_ARCHITECTURE / 10}, got {architecture / 10}; "
            "use a newer GPU or --device cpu"
        )
    nvrtc = load_nvrtc()
    nearest = max(supported for supported in nvrtc.getSupportedArchs() if supported <= architecture)
    target = f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"
    include_directories = _find_include_directories(nvrtc.getVersion()[0])
    return ["-std=c++17", f"-arch={target}", *(f"-I{directory}" for directory in include_directories)]


def _find_include_directories(major_version: int) -> list[Path]:
    """Search NVIDIA's wheels, then CUDA toolkits. mma.h needs files from both the runtime and the compiler wheel."""
    from cupy.cuda import get_cuda_path

    nvidia_spec = importlib.util.find_spec("nvidia")
    wheel_names = ("cuda_runtime", "cuda_nvcc", "cuda_cccl") if major_version == 12 else (f"cu{major_version}",)
    sites = (nvidia_spec and nvidia_spec.submodule_search_locations) or ()
    roots = [Path(site, wheel_name) for site in sites for wheel_name in wheel_names]
    nvcc = shutil.which("nvcc")
    toolkits = get_cuda_path(), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"
    roots += [Path(toolkit) for toolkit in toolkits if toolkit]
    directories = (root / name for root in roots for name in ("include", "include/cccl"))
    return list(dict.fromkeys(directory for directory in directories if directory.is_dir()))
