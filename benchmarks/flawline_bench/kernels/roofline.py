"""Roofline lower bounds on kernel time, from memory traffic and operation counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from flawline_bench.reporting.tables import format_table
from flawline_kernels.contract import HAM_REDUCTION, ADConvShape, HAMShape

_FP16_BYTES = 2


@dataclass(frozen=True)
class PeakRates:
    """A GPU's published rates, per second."""

    bytes: float
    tensor_flops: float  # dense FP16 with FP32 accumulation
    scalar_flops: float  # FP32


# Keyed by a substring of the driver's device name. Per clock, an SM does 256 FP32 operations, and its tensor cores 4096
# (H100, H200: 132 SMs at 1.98 GHz, or 1.83 GHz for the tensor cores) or 1024 (RTX A6000: 84 SMs at 1.8 GHz).
PEAK_RATES = {
    "H100 80GB HBM3": PeakRates(3.35e12, 989e12, 67e12),
    "H200": PeakRates(4.8e12, 989e12, 67e12),
    "RTX A6000": PeakRates(768e9, 154.8e12, 38.7e12),
}


@dataclass(frozen=True)
class KernelCost:
    """Each input and weight is read once, and each output written once. A multiply-add is two operations."""

    bytes: int
    tensor_flops: int = 0
    scalar_flops: int = 0

    def compute_min_microseconds(self, rates: PeakRates) -> float:
        compute_seconds = max(self.tensor_flops / rates.tensor_flops, self.scalar_flops / rates.scalar_flops)
        return 1e6 * max(self.bytes / rates.bytes, compute_seconds)


def find_peak_rates(gpu_name: str) -> PeakRates | None:
    return next((rates for name, rates in PEAK_RATES.items() if name in gpu_name), None)


def compute_layer_cost(shape: ADConvShape | HAMShape) -> KernelCost:
    input_count, output_count = math.prod(shape.input_shape), math.prod(shape.output_shape)
    if isinstance(shape, HAMShape):
        mlp_weight_count, pixel_count = 2 * shape.channels**2 // HAM_REDUCTION, input_count // shape.channels
        # Each input value enters one max and two sum reductions, and is multiplied by two attention gates.
        flops = 5 * input_count + 2 * (98 * pixel_count + shape.batch * mlp_weight_count)
        return KernelCost(_FP16_BYTES * (input_count + output_count + mlp_weight_count + 98), 0, flops)
    term_count = 9 * shape.in_channels + shape.out_channels  # of the dilated and the pointwise convolutions
    value_count = input_count + output_count + shape.out_channels * (term_count + 9 + 1)
    return KernelCost(_FP16_BYTES * value_count, 2 * term_count * output_count, 2 * 9 * output_count)


def compute_frame_costs(size: int, channels: int = 3, class_count: int = 5) -> dict[str, KernelCost]:
    """Return the pre- and postprocessing costs for an 8-bit frame that needs no resizing and has no candidates."""
    anchor_count = sum((size // stride) ** 2 for stride in (8, 16, 32))
    return {
        "Preprocess": KernelCost((1 + _FP16_BYTES) * channels * size**2),
        "Decode and NMS": KernelCost(_FP16_BYTES * anchor_count * class_count),
    }


def format_roofline_table(costs: Iterable[tuple[str, KernelCost]]) -> str:
    rows = []
    for name, cost in costs:
        mflops = (f"{count / 1e6:.0f}" for count in (cost.tensor_flops, cost.scalar_flops))
        times_us = (f"{cost.compute_min_microseconds(rates):.2f}" for rates in PEAK_RATES.values())
        rows.append([name, f"{cost.bytes / 1e6:.2f}", *mflops, *times_us])
    headings = ["Kernel", "MB", "Tensor MFLOP", "Scalar MFLOP", *(f"{name}, µs" for name in PEAK_RATES)]
    return format_table(headings, rows, align_right=True)
