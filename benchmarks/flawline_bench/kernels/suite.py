"""Checks and benchmarks of AHF's layers at the input `sizes`. Each returns a JSON-serializable report.

With `seconds=0`, each layer is timed once, as a smoke test whose timings are meaningless.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from flawline.backends.cuda.devices import get_gpu_info
from flawline_bench.kernels.bench import LayerBenchmark, open_layer_benchmark
from flawline_bench.kernels.layers import TOLERANCE, ReferenceLayer, Shape, format_layer_label, get_ahf_layer_shapes
from flawline_bench.kernels.roofline import compute_layer_cost, find_peak_rates
from flawline_kernels.contract import HAMShape
from flawline_kernels.ops.tilings import Tiling, set_preferred_tilings

Report = dict[str, Any]
DEFAULT_SIZES = (640, 1280)

_RUNS_PER_GRAPH = 100
_MAX_TIME_RATIO = 0.98  # of a new tiling to the current one; a smaller gain may be noise


def check_kernels(sizes: Sequence[int] = DEFAULT_SIZES) -> Report:
    """Compare the kernels' outputs with PyTorch in FP32."""
    return _measure_layers(
        sizes, 0, lambda layer, benchmark, _: _check_error(benchmark.measure_error(layer.tilings[0]))
    )


def sweep_tilings(sizes: Sequence[int] = DEFAULT_SIZES, seconds: float = 60) -> Report:
    """Check and time every tiling, and use the fastest for the rest of this process."""

    def time_tilings(layer: ReferenceLayer, benchmark: LayerBenchmark, seconds: float) -> Report:
        checks = {tiling.text: _check_error(benchmark.measure_error(tiling)) for tiling in layer.tilings}
        valid_tilings = [tiling for tiling in layer.tilings if checks[tiling.text]["passed"]]
        replays = {tiling.text: benchmark.capture_kernel(tiling) for tiling in valid_tilings}
        times_us = benchmark.measure_microseconds(replays, seconds) if replays else {}
        results = {text: {**check, "us": times_us.get(text)} for text, check in checks.items()}
        return {"passed": len(replays) == len(results), "tilings": results}

    report = _measure_layers(sizes, seconds, time_tilings)
    report["winners"] = select_best_tilings(row["tilings"] for row in report["layers"] if "tilings" in row)
    set_preferred_tilings(report["winners"])
    return report


def benchmark_kernels(sizes: Sequence[int] = DEFAULT_SIZES, seconds: float = 40) -> Report:
    """Time the kernels against unfused cuDNN. If torch has no CUDA, the cuDNN metrics are None."""

    def time_layer(layer: ReferenceLayer, benchmark: LayerBenchmark, seconds: float) -> Report:
        tiling, cost = layer.tilings[0], compute_layer_cost(layer.shape)
        peak_rates = find_peak_rates(get_gpu_info().name)
        row = {**_check_error(benchmark.measure_error(tiling)), "tiling": tiling.text, **asdict(cost)}
        replays = {"kernel": benchmark.capture_kernel(tiling)}
        if torch.cuda.is_available():
            replays["cudnn"], error = benchmark.capture_cudnn()
            row["cudnn_error"] = _check_error(error)["error"]
        times_us = benchmark.measure_microseconds(replays, seconds)
        speedup = times_us["cudnn"] / times_us["kernel"] if "cudnn" in times_us else None
        min_time_us = peak_rates and cost.compute_min_microseconds(peak_rates)
        return row | {
            "floor_us": min_time_us,
            "us": times_us["kernel"],
            "cudnn_us": times_us.get("cudnn"),
            "speedup": speedup,
            "target": _get_target_speedup(layer.shape),
        }

    report = _measure_layers(sizes, seconds, time_layer)
    report["targets"] = {
        row["layer"]: row["passed"] and row.get("speedup") and row["speedup"] >= row["target"]
        for row in report["layers"]
    }
    return report


def select_best_tilings(layer_results: Iterable[dict[str, Report]]) -> list[str]:
    """Return, per channel width, the tiling with the lowest geometric mean time. Layers list the current one first."""
    times_us: dict[tuple[int, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for results in layer_results:
        for index, (text, result) in enumerate(results.items()):
            weighted_us = result["us"] * (1 if index else _MAX_TIME_RATIO) if result["passed"] else math.inf
            times_us[Tiling.from_text(text).widths][text].append(weighted_us)
    minima = (min((math.prod(times), text) for text, times in candidates.items()) for candidates in times_us.values())
    return [text for time_product, text in minima if time_product < math.inf]


def _measure_layers(
    sizes: Sequence[int], seconds: float, measure_layer: Callable[[ReferenceLayer, LayerBenchmark, float], Report]
) -> Report:
    shapes, rows = [shape for size in sizes for shape in get_ahf_layer_shapes(size)], []
    for shape in shapes:
        layer = ReferenceLayer(shape)
        try:
            with open_layer_benchmark(layer, _RUNS_PER_GRAPH if seconds else 1) as benchmark:
                row = measure_layer(layer, benchmark, seconds / len(shapes))
        except Exception as error:  # the remaining layers are still measured
            row = {"passed": False, "failure": f"{type(error).__name__}: {error}"}
        rows.append({"layer": format_layer_label(shape), **row})
    return {"passed": all(row["passed"] for row in rows), "tolerance": TOLERANCE, "layers": rows}


def _check_error(error: float) -> Report:
    return {"passed": error < TOLERANCE, "error": error if math.isfinite(error) else None}


def _get_target_speedup(shape: Shape) -> int:
    """Return the kernel's target speedup over unfused cuDNN."""
    if isinstance(shape, HAMShape):
        return 3
    return 2 if shape.out_channels <= 64 else 1
