"""Workaround for the Linux wheel of TensorRT-RTX 1.7 (seen in 1.7.1.116).

Its ONNX parser calls dlopen("libtensorrt_rtx.so"), but the wheel contains only libtensorrt_rtx.so.1, so the process
aborts at the first plugin. A symlink would need write access to site-packages, or LD_LIBRARY_PATH set before Python
starts. Delete this module once the minimum supported release parses a plugin node without it.
"""

import ctypes
import struct
import tempfile


def load_library_alias(soname: str, alias: str) -> None:
    """Make dlopen(`alias`) resolve to the already loaded library `soname`.

    This loads an ELF shared object with no code, whose soname is `alias` and whose only dependency is `soname`.
    """
    string_table = f"\0{soname}\0{alias}\0".encode()
    dynamic_offset, dynamic_size = 64 + 3 * 56, 7 * 16
    symbol_table_offset = dynamic_offset + dynamic_size
    string_table_offset = symbol_table_offset + 24
    file_size = string_table_offset + len(string_table)
    with open("/proc/self/exe", "rb") as interpreter:  # noqa: PTH123
        identification, machine = struct.unpack("=16s2xH", interpreter.read(20))
    elf_image = struct.pack("=16sHHIQQQI6H", identification, 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)  # ET_DYN
    for segment_type, offset, size, alignment in [
        (1, 0, file_size, 0x10000),  # PT_LOAD
        (2, dynamic_offset, dynamic_size, 8),  # PT_DYNAMIC
        (0x6474E551, 0, 0, 16),  # PT_GNU_STACK: the stack stays non-executable
    ]:
        elf_image += struct.pack("=II6Q", segment_type, 6, offset, offset, offset, size, size, alignment)
    for dynamic_entry in [
        (1, 1),  # DT_NEEDED
        (14, len(soname) + 2),  # DT_SONAME
        (5, string_table_offset),  # DT_STRTAB
        (6, symbol_table_offset),  # DT_SYMTAB
        (10, len(string_table)),  # DT_STRSZ
        (11, 24),  # DT_SYMENT
        (0, 0),  # DT_NULL
    ]:
        elf_image += struct.pack("=QQ", *dynamic_entry)
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(elf_image + bytes(24) + string_table)
        file.flush()
        ctypes.CDLL(file.name)
