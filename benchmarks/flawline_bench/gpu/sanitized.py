"""The program that compute-sanitizer runs: every flawline kernel, at a small input size."""

import sys

from flawline_bench.gpu.input_checks import check_input_modes
from flawline_bench.kernels.suite import check_kernels

if __name__ == "__main__":
    size = int(sys.argv[1])
    failures = [result for result in (check_kernels(sizes=(size,)), check_input_modes(size)) if not result["passed"]]
    sys.exit(str(failures) if failures else 0)
