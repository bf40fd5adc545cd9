"""Loads and launches every kernel. Tests replace `load_kernel` and `get_driver` with the CPU emulator's."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from flawline_kernels.errors import KernelError
from flawline_kernels.jit.compiler import compile_kernel

# A plain int is a device pointer. A NumPy scalar, a record or bytes must have the size of the C++ parameter.
Argument = int | bytes | np.generic | np.ndarray
Extent = int | tuple[int, ...]

_load_lock = threading.Lock()
_function_handles: dict[tuple[int, str, str], int] = {}


def get_driver() -> Any:
    """Return CuPy's binding of the CUDA driver API."""
    from cupy.cuda import driver

    return driver


def load_kernel(header: str, kernel_name: str) -> int:
    """Return the current context's handle for a kernel in cuda/`header`. `kernel_name` is its qualified C++ name.

    The first call compiles it or reads the cache, so launch each kernel once before capturing a graph.
    """
    from cupy.cuda import runtime

    driver = get_driver()
    if not driver.ctxGetCurrent():  # a new thread has no context until the runtime API binds one
        runtime.setDevice(runtime.getDevice())
    key = driver.ctxGetCurrent(), header, kernel_name
    with _load_lock:
        if key not in _function_handles:
            properties = runtime.getDeviceProperties(runtime.getDevice())
            compiled = compile_kernel(header, kernel_name, 10 * properties["major"] + properties["minor"])
            _function_handles[key] = driver.moduleGetFunction(driver.moduleLoadData(compiled.image), compiled.symbol)
        return _function_handles[key]


class BoundKernel:
    """A loaded kernel with a reusable parameter buffer. It is not thread-safe.

    `parameter_sizes` are in bytes. The caller packs the arguments into `parameters`, unpadded, before `launch_grid`.
    """

    def __init__(self, header: str, kernel_name: str, parameter_sizes: Sequence[int]) -> None:
        self.name = kernel_name
        self.parameters = ctypes.create_string_buffer(sum(parameter_sizes))
        addresses = list(accumulate(parameter_sizes, initial=ctypes.addressof(self.parameters)))
        self._pointer_array = (ctypes.c_void_p * len(addresses))(*addresses)
        self._pointer_array_address = ctypes.addressof(self._pointer_array)
        self._driver = get_driver()
        try:
            self._function_handle = load_kernel(header, kernel_name)
        except KernelError:
            raise
        except RuntimeError as error:  # the base of CuPy's driver and runtime errors
            raise KernelError(f"CUDA can't load {kernel_name}: {error}") from error

    def launch_grid(self, grid: tuple[int, ...], block: tuple[int, ...], stream: int) -> None:
        """Enqueue the kernel, or raise KernelError. `grid` and `block` are (x, y, z). CUDA copies the parameters."""
        try:
            self._driver.launchKernel(self._function_handle, *grid, *block, 0, stream, self._pointer_array_address, 0)
        except RuntimeError as error:
            raise KernelError(f"CUDA can't launch {self.name}: {error}") from error


def launch_kernel(
    header: str, kernel_name: str, grid: Extent, block: Extent, arguments: Sequence[Argument], stream: int
) -> None:
    """Enqueue a kernel on `stream`, or raise KernelError. Once it is loaded, no CUDA call blocks or allocates."""
    packed_arguments = list(map(_pack_argument, arguments))
    bound_kernel = BoundKernel(header, kernel_name, list(map(len, packed_arguments)))
    bound_kernel.parameters.raw = b"".join(packed_arguments)
    bound_kernel.launch_grid(_convert_to_dim3(grid), _convert_to_dim3(block), stream)


def _pack_argument(value: Argument) -> bytes:
    if isinstance(value, int):
        return value.to_bytes(8, "little")
    return value.tobytes() if isinstance(value, np.generic | np.ndarray) else value


def _convert_to_dim3(extent: Extent) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3] if isinstance(extent, tuple) else (extent, 1, 1)
