"""Checks that the emulator detects each type of kernel bug in samples.cuh."""

from pathlib import Path

import numpy as np
import pytest

from flawline_kernels.jit.launcher import launch_kernel
from support.emulation.kernels import EmulationError, Emulator

SAMPLES_HEADER = str(Path(__file__).with_name("samples.cuh"))
SCALING_DTYPE = np.dtype([("count", np.int64), ("factor", np.float32)], align=True)
VALUES = np.arange(256, dtype=np.float32).reshape(64, 4)
BUGS = ["none", "overrun", "shared overrun", "misaligned", "half warp", "two barriers", "matrix address"]
BUGS += ["no barrier", "no wait"]


def run_reverse_kernel(device, bug):
    values = device.copy_to_device(VALUES)
    launch_kernel(SAMPLES_HEADER, "reverse_values<0>", 1, 64, [values, np.int32(BUGS.index(bug))], 0)
    return device.copy_to_host(values, VALUES.shape, np.float32)


def test_deferred_launch_copies_its_arguments():
    queue = []
    values, total = np.arange(150, dtype=np.float32), np.zeros(1, np.float32)
    with Emulator(lambda stream, run_launch: queue.append((stream, run_launch))).patch_launcher():
        scaling = np.array((150, 2), SCALING_DTYPE)
        launch_kernel(SAMPLES_HEADER, "compute_scaled_sum", 3, 64, [values.ctypes.data, scaling, total.ctypes.data], 7)
        scaling["factor"] = 0
    ((stream, run_launch),) = queue
    assert (stream, total[0]) == (7, 0)
    run_launch()
    assert total[0] == 2 * values.sum()


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("overrun", "heap-buffer-overflow"),
        ("shared overrun", "global-buffer-overflow"),
        ("misaligned", "misaligned address"),
        ("half warp", "only some lanes"),
        ("two barriers", "different barriers"),
        ("matrix address", "aligned to 32 bytes"),
    ],
)
def test_violation_raises_and_the_next_launch_succeeds(emulator, bug, message):
    with pytest.raises(EmulationError, match=message):
        run_reverse_kernel(emulator, bug)
    np.testing.assert_array_equal(run_reverse_kernel(emulator, "none"), VALUES[::-1])


@pytest.mark.parametrize("bug", ["no barrier", "no wait"])
def test_data_race_produces_nan(emulator, bug):
    assert np.isnan(run_reverse_kernel(emulator, bug)).any()


def test_wrong_parameter_size_or_invalid_grid_raises(emulator):
    with pytest.raises(EmulationError, match=r"\[8, 4\] bytes, got \[8, 8\]"):
        launch_kernel(SAMPLES_HEADER, "reverse_values<0>", 1, 64, [0, np.int64(0)], 0)
    with pytest.raises(EmulationError, match=r"invalid launch configuration: grid \(1, 65536, 1\)"):
        launch_kernel(SAMPLES_HEADER, "reverse_values<0>", (1, 65536), 64, [0, np.int32(0)], 0)
