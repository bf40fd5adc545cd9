"""Compile kernels for the emulator. Libraries are cached by a hash of the command and the preprocessed source."""

import hashlib
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from flawline_kernels.jit.compiler import CUDA_SOURCE_DIRECTORY

EMULATOR_DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = EMULATOR_DIRECTORY.parents[3] / "build" / "emulator"
COMMON_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"]
COMMON_FLAGS += [f"-I{EMULATOR_DIRECTORY / 'include'}", f"-I{CUDA_SOURCE_DIRECTORY}"]
if platform.machine() == "x86_64":
    COMMON_FLAGS += ["-mavx2", "-mf16c", "-fcf-protection=none"]
SANITIZER_FLAGS = ["-g1", "-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]


@cache
def build_runtime(sanitized):
    return _build_library(
        (EMULATOR_DIRECTORY / "runtime.cpp").read_text(), ["-O2", *(SANITIZER_FLAGS if sanitized else [])]
    )


@cache
def build_kernel(header, kernel_name, sanitized):
    """`header` is a file in the package's cuda directory, or an absolute path."""
    # AddressSanitizer guards a template's static variables, here its shared memory, only if they are file-local.
    source = f'#include "emulator.h"\nnamespace {{\n#include "{header}"\n}}\nEMULATOR_EXPORT({kernel_name})\n'
    flags = ["-Og", *SANITIZER_FLAGS] if sanitized else ["-O2"]
    return _build_library(source, [*flags, str(build_runtime(sanitized))])


def build_program(source_paths, include_directories):
    """Build a shared library from host code that launches kernels through the CUDA runtime API."""
    source = "".join(f'#include "{path}"\n' for path in ["emulator.h", *source_paths])
    return _build_library(
        source, ["-Og", str(build_runtime(False))], [f"-I{directory}" for directory in include_directories]
    )


def _build_library(source, flags, include_flags=()):
    command = ["g++", *COMMON_FLAGS, *include_flags, "-x", "c++", "-", "-x", "none", *flags]
    preprocessed_source = _run_compiler(["g++", *COMMON_FLAGS, *include_flags, "-E", "-x", "c++", "-"], source)
    library_path = (
        BUILD_DIRECTORY / f"{hashlib.sha256(repr((command, preprocessed_source)).encode()).hexdigest()[:24]}.so"
    )
    if not library_path.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD_DIRECTORY) as directory:
            temporary_path = Path(directory, library_path.name)
            _run_compiler([*command, "-o", str(temporary_path)], source)
            temporary_path.replace(library_path)
    return library_path


def get_sanitizer_environment():
    """Return the environment variables that a Python process needs to load sanitized libraries."""
    library_path = _run_compiler(["g++", "-print-file-name=libasan.so"], "").strip()
    return {**os.environ, "LD_PRELOAD": library_path, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


def _run_compiler(command, source):
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
