"""`python -m flawline_bench.kernels`. It uses argparse, to run on a GPU machine that has little but torch and CuPy."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from flawline.backends.cuda.devices import get_gpu_unavailable_reason
from flawline_bench.kernels.layers import format_layer_label, get_ahf_layer_shapes
from flawline_bench.kernels.roofline import compute_frame_costs, compute_layer_cost, format_roofline_table
from flawline_bench.reporting.reports import format_json
from flawline_kernels.ops.tilings import TILING_TABLE_PATH, write_default_tilings

_SIZED_COMMAND_HELP = {
    "floors": "print the roofline lower bound on each kernel's time",
    "check": "compare the kernels' outputs with PyTorch",
    "sweep": "time every tiling, and report the fastest",
    "race": "time the kernels against cuDNN",
}


def main(arguments: Sequence[str] | None = None) -> int | str:
    """Return the argument for `sys.exit`: an exit status or an error message."""
    options = _create_argument_parser().parse_args(arguments)
    if options.command == "adopt":
        return _adopt_tilings(options.report)
    if options.command == "floors":
        for size in options.size:
            layer_costs = [
                (format_layer_label(shape), compute_layer_cost(shape)) for shape in get_ahf_layer_shapes(size)
            ]
            print(f"At {size}:\n\n{format_roofline_table([*layer_costs, *compute_frame_costs(size).items()])}\n")
        return 0
    if reason := get_gpu_unavailable_reason():
        return f"{options.command} requires a GPU: {reason}"
    from flawline_bench.kernels.suite import benchmark_kernels, check_kernels, sweep_tilings

    commands: dict[str, Callable] = {"check": check_kernels, "sweep": sweep_tilings, "race": benchmark_kernels}
    report = commands[options.command](options.size)
    print(format_json(report), end="")
    return 0 if report["passed"] else 1


def _create_argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m flawline_bench.kernels", description="Benchmark ADConv and HAM.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, help_text in _SIZED_COMMAND_HELP.items():
        commands.add_parser(name, help=help_text).add_argument(
            "--size", type=_parse_size, nargs="+", default=[640, 1280], help="input sizes in pixels, multiples of 32"
        )
    commands.add_parser("adopt", help="write a sweep's fastest tilings to tilings.inc").add_argument(
        "report", type=Path, help="the JSON report of sweep or of make gpu-check"
    )
    return parser


def _parse_size(text: str) -> int:
    if not text.isdecimal() or int(text) not in range(32, 8193, 32):
        raise argparse.ArgumentTypeError(f"expected a multiple of 32 from 32 to 8192, got {text}")
    return int(text)


def _adopt_tilings(report_path: Path) -> int | str:
    try:
        best_tilings = list(_find_best_tilings(json.loads(report_path.read_bytes())))
        if not best_tilings:
            return f'{report_path}: the report has no "winners" entry; pass the JSON report of a sweep'
        write_default_tilings(best_tilings, TILING_TABLE_PATH)
    except (OSError, ValueError) as error:
        return f"{report_path}: {error}"
    print(f"{TILING_TABLE_PATH} now uses:", *best_tilings, sep="\n")
    return 0


def _find_best_tilings(node: object) -> Iterator[str]:
    """Yield the items of every "winners" list in the JSON value `node`, at any depth."""
    if isinstance(node, dict):
        yield from node.get("winners", ())
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _find_best_tilings(child)


if __name__ == "__main__":
    sys.exit(main())
