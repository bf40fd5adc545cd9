"""`device` runs a kernel test on the emulator under AddressSanitizer, and again, marked gpu, on a real device."""

import shutil
import subprocess

import numpy as np
import pytest
from filelock import FileLock

from support.emulation.kernels import SanitizedEmulator


class CudaDevice:
    """The emulator's `copy_to_device` and `copy_to_host`, on the default stream of a real GPU."""

    def __init__(self, cupy):
        self._cupy = cupy
        self._arrays = []

    def copy_to_device(self, array):
        self._arrays.append(self._cupy.asarray(np.frombuffer(array.tobytes(), np.uint8)))
        return self._arrays[-1].data.ptr

    def copy_to_host(self, pointer, shape, dtype):
        runtime = self._cupy.cuda.runtime
        array = np.empty(shape, dtype)
        runtime.deviceSynchronize()
        runtime.memcpy(array.ctypes.data, pointer, array.nbytes, runtime.memcpyDeviceToHost)
        return array


@pytest.fixture(scope="session")
def sanitized_emulator():
    emulator = SanitizedEmulator()
    yield emulator
    emulator.close()


@pytest.fixture
def emulator(sanitized_emulator):
    sanitized_emulator.launched_kernels.clear()
    with sanitized_emulator.patch_launcher():
        yield sanitized_emulator


@pytest.fixture
def cuda_device():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device is available")
    return CudaDevice(cupy)


@pytest.fixture(params=["emulator", pytest.param("cuda_device", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def cmake_build(pytestconfig):
    """The up-to-date CMake build directory. It is that of `make cmake`, so that the kernels are compiled once."""
    if not (shutil.which("cmake") and shutil.which("nvcc")):
        pytest.skip("CMake or nvcc is missing")
    directory = pytestconfig.rootpath / "build"
    directory.mkdir(exist_ok=True)
    with FileLock(directory / "cmake.lock"):
        for arguments in ["-S", pytestconfig.rootpath, "-B", directory], ["--build", directory]:
            result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
    return directory
