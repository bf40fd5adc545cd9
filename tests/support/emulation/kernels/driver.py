"""An emulated CUDA driver."""

import ctypes
import math
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import numpy as np

from flawline_kernels.jit import launcher
from support.emulation.kernels import build, host


class EmulationError(AssertionError):
    """A kernel or its launch violated a CUDA constraint."""


class Emulator:
    """Runs kernels in this process, where any host address serves as a device pointer.

    `submit_launch(stream, run_launch)` schedules a launch, by default synchronously. The arguments are already copied.
    """

    sanitized = False

    def __init__(self, submit_launch=lambda stream, run_launch: run_launch()):
        self.submit_launch = submit_launch
        self.launched_kernels = []  # kernel names, in launch order
        self._kernels = []
        self._allocations = []

    @contextmanager
    def patch_launcher(self):
        try:
            with mock.patch.multiple(launcher, load_kernel=self.load_kernel, get_driver=lambda: self):
                yield self
        finally:
            while self._allocations:
                self._call_host("free_memory", self._allocations.pop())

    def load_kernel(self, header, kernel_name):
        entry = kernel_name, str(build.build_kernel(header, kernel_name, self.sanitized))
        if entry not in self._kernels:
            self._kernels.append(entry)
        return self._kernels.index(entry)

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, pointer_array, extra):
        kernel_name, library_path = self._kernels[function]
        extents = gx, gy, gz, bx, by, bz
        if min(extents) < 1 or gx >= 2**31 or max(gy, gz) > 65535 or bx * by * bz > 1024 or bz > 64:
            raise EmulationError(
                f"{kernel_name}: invalid launch configuration: grid {extents[:3]}, block {extents[3:]}"
            )
        expected_sizes = self._call_host("get_parameter_sizes", library_path)
        addresses = list((ctypes.c_size_t * (len(expected_sizes) + 1)).from_address(pointer_array))
        if (actual_sizes := [end - start for start, end in pairwise(addresses)]) != expected_sizes:
            raise EmulationError(f"{kernel_name}: expected parameter sizes {expected_sizes} bytes, got {actual_sizes}")
        parameters = ctypes.string_at(addresses[0], sum(expected_sizes))

        def run_launch():
            if error_message := self._call_host("run_kernel", library_path, extents, parameters):
                raise EmulationError(f"{kernel_name}: {error_message.decode()}")

        self.launched_kernels.append(kernel_name)
        self.submit_launch(stream, run_launch)

    def copy_to_device(self, array):
        """Return a device pointer to a contiguous copy of `array`. It is freed when `installed` exits."""
        self._allocations.append(self._call_host("copy_to_device", array.tobytes()))
        return self._allocations[-1]

    def copy_to_host(self, pointer, shape, dtype):
        content = self._call_host("copy_to_host", pointer, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(content, dtype).reshape(shape).copy()

    def _call_host(self, function_name, *arguments):
        return getattr(host, function_name)(*arguments)


class SanitizedEmulator(Emulator):
    """Runs kernels in a child process under AddressSanitizer. Pointers must come from `copy_to_device`."""

    sanitized = True

    def __init__(self):
        super().__init__()
        self._process = None

    def close(self):
        if self._process:
            self._process.communicate()
            self._stderr_file.close()
        self._process, self._allocations = None, []

    def _call_host(self, function_name, *arguments):
        if not self._process:
            self._stderr_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr_file}
            command = [sys.executable, "-I", "-S", host.__file__]
            self._process = subprocess.Popen(command, env=build.get_sanitizer_environment(), **pipes)
        try:
            pickle.dump((function_name, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._process.wait()
            self._stderr_file.seek(0)
            sanitizer_report = self._stderr_file.read()
            self.close()
            raise EmulationError(sanitizer_report) from None
