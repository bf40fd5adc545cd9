"""Loads and runs the emulator's libraries. As a script, it serves pickled calls from a parent process over pipes."""

import ctypes
import pickle
import sys
import threading
from functools import cache
from itertools import takewhile

_run_lock = threading.Lock()  # the scheduler's state is global
_load_library = cache(ctypes.CDLL)


def get_parameter_sizes(library_path):
    get_sizes = _load_library(library_path).get_parameter_sizes
    get_sizes.restype = ctypes.POINTER(ctypes.c_int)
    return list(takewhile(bool, get_sizes()))


def run_kernel(library_path, extents, parameters):
    """Return the error message as bytes, or None on success."""
    library = _load_library(library_path)
    library.run_grid.restype = ctypes.c_char_p
    with _run_lock:
        return library.run_grid(library.run_thread, parameters, (ctypes.c_uint * 6)(*extents))


def copy_to_device(content):
    """Align to 256 bytes, as cudaMalloc does, but add no padding, so that the sanitizer detects any overrun."""
    address = ctypes.c_void_p()
    _load_library(None).posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(len(content)))
    ctypes.memmove(address, content, len(content))
    return address.value


def copy_to_host(address, size):
    return ctypes.string_at(address, size)


def free_memory(address):
    _load_library(None).free(ctypes.c_void_p(address))


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        function_name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[function_name](*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()
