"""Usage: python -m flawline_bench.harness.subprocess_main MODULE:FUNCTION ARGUMENT...

Runs an entry point, and prints the peak memory as the last line of standard error. The parent cannot query it,
because a child's `ru_maxrss` starts at its parent's size.
"""

import atexit
import sys
from pathlib import Path
from pkgutil import resolve_name

PEAK_MEMORY_PREFIX = "VmHWM:"


def _print_peak_memory() -> None:
    lines = Path("/proc/self/status").read_text().splitlines()
    print("\n" + next(line for line in lines if line.startswith(PEAK_MEMORY_PREFIX)), file=sys.stderr)


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    if sys.platform == "linux":
        atexit.register(_print_peak_memory)
    resolve_name(sys.argv.pop(1))()
