"""Interleaved timing, so that background load and clock ramp-up affect all calls equally."""

import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Schedule(NamedTuple):
    """After `warmup_rounds`, timing lasts about `seconds` in total and at least `min_rounds`."""

    seconds: float
    min_rounds: int = 5
    warmup_rounds: int = 3


def create_schedule(seconds: float) -> Schedule:
    """Return the default schedule, or a single round with no warm-up if `seconds` is 0."""
    return Schedule(seconds) if seconds else Schedule(0, min_rounds=1, warmup_rounds=0)


def summarize_durations(durations: Sequence[float], frames_per_call: int = 1) -> dict[str, float]:
    """Convert seconds per call to milliseconds per frame. `fps` is computed from the median."""
    p50_ms, p99_ms, max_ms = (np.percentile(durations, [50, 99, 100]) * 1e3 / frames_per_call).tolist()
    metrics = {"p50_ms": p50_ms, "p99_ms": p99_ms, "max_ms": max_ms, "fps": 1e3 / p50_ms}
    return {name: float(f"{value:.4g}") for name, value in metrics.items()} | {"calls": len(durations)}


def time_interleaved[Name](calls: Mapping[Name, Callable[[], object]], schedule: Schedule) -> dict[Name, list[float]]:
    """Run each of `calls` once per round, and return the durations in seconds. Calls must be synchronous.

    Each round is shuffled, so that no call always inherits the cache state of the same predecessor.
    """
    names, rng = list(calls), random.Random(0)
    for _, name in itertools.product(range(schedule.warmup_rounds), names):
        calls[name]()
    durations: dict[Name, list[float]] = {name: [] for name in names}
    round_count, deadline = 0, time.perf_counter() + schedule.seconds
    while names and (round_count < schedule.min_rounds or time.perf_counter() < deadline):
        rng.shuffle(names)
        for name in names:
            call, start_time = calls[name], time.perf_counter()
            call()
            durations[name].append(time.perf_counter() - start_time)
        round_count += 1
    return durations
