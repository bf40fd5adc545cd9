"""Times runners on frames, singly and streamed, for both `flawline bench` and `make gpu-check`."""

import itertools
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flawline_bench.harness.runners import Runner
from flawline_bench.harness.timing import Schedule, summarize_durations, time_interleaved


class Workload(NamedTuple):
    runner: Runner
    frames: Sequence[Any]


def time_frame(runner: Runner, frame: np.ndarray) -> tuple[float, ...]:
    """Return the seconds of one call, followed by those of its stages if the runner measures them."""
    start_time = time.perf_counter()
    runner(frame)
    return time.perf_counter() - start_time, *runner.get_stage_seconds()


def time_single_frames[Name](
    workloads: Mapping[Name, Workload], schedule: Schedule, frames_per_round: int = 1
) -> dict[Name, dict[str, Any]]:
    """Cycle through each workload's frames. Return the "frame" summary, and the median "stages_ms" if measured."""
    samples: dict[Name, list[tuple[float, ...]]] = {name: [] for name in workloads}
    frame_cycles = {name: itertools.cycle(workload.frames) for name, workload in workloads.items()}

    def run_round(name: Name) -> None:
        frames = itertools.islice(frame_cycles[name], frames_per_round)
        samples[name] += [time_frame(workloads[name].runner, frame) for frame in frames]

    time_interleaved({name: partial(run_round, name) for name in workloads}, schedule)
    warmup_count = schedule.warmup_rounds * frames_per_round
    return {name: _summarize_samples(samples[name][warmup_count:]) for name in workloads}


def time_streams[Name](workloads: Mapping[Name, Workload], schedule: Schedule) -> dict[Name, dict[str, float]]:
    """Stream all of a workload's frames in each round, and return per-frame summaries."""
    calls = {name: partial(workload.runner.stream_frames, workload.frames) for name, workload in workloads.items()}
    durations = time_interleaved(calls, schedule)
    return {name: summarize_durations(durations[name], len(workload.frames)) for name, workload in workloads.items()}


def _summarize_samples(samples: Sequence[tuple[float, ...]]) -> dict[str, Any]:
    total, *stage_seconds = np.array(samples).T
    summary = {"frame": summarize_durations(total.tolist())}
    if stage_seconds:
        preprocess, network = stage_seconds
        overhead = total - network
        stages = {"before": preprocess, "network": network, "after": overhead - preprocess, "outside": overhead}
        summary["stages_ms"] = {name: round(float(np.median(seconds)) * 1e3, 3) for name, seconds in stages.items()}
    return summary
