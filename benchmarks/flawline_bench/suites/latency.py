"""Latency of several runners on the same frames: singly, streamed, and after an idle pause."""

import itertools
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from flawline.errors import FrameError
from flawline_bench.harness.runners import Runner
from flawline_bench.harness.timing import Schedule, summarize_durations
from flawline_bench.harness.workloads import Workload, time_frame, time_single_frames, time_streams

PAUSE_SECONDS = (0.1, 1.0)
MAX_FRAMES = 32

FramesBySource = Mapping[str, np.ndarray]

_FRAMES_PER_ROUND = 8  # keeps a model's weights in the CPU caches, as on a line that runs only that model
_STREAM_TIME_FRACTION = 0.4


def measure_latency(
    runners: Mapping[str, Runner], frames_by_source: FramesBySource, seconds: float, frames_per_pause: int
) -> dict[str, dict[str, Any]]:
    """Return a report row for each runner. The runners must be unused, because the first frame is timed too."""
    frames = list(frames_by_source.values())
    rows = {name: _warm_up_runner(runner, frames_by_source) for name, runner in runners.items()}
    print(f"Timing {len(runners)} runner(s) for at least {seconds:g} s", file=sys.stderr)
    single_summaries = time_single_frames(
        {name: Workload(runner, frames) for name, runner in runners.items()},
        Schedule(seconds * (1 - _STREAM_TIME_FRACTION), math.ceil(len(frames) / _FRAMES_PER_ROUND), warmup_rounds=0),
        _FRAMES_PER_ROUND,
    )
    streamed_frames = frames * max(1, MAX_FRAMES // len(frames) if seconds else 1)
    stream_summaries = time_streams(
        {name: Workload(runner, streamed_frames) for name, runner in runners.items()},
        Schedule(seconds * _STREAM_TIME_FRACTION, 3 if seconds else 1, warmup_rounds=0),
    )
    for name, row in rows.items():
        row |= single_summaries[name] | {"stream_fps": stream_summaries[name]["fps"]}
    for pause, (name, runner) in itertools.product(PAUSE_SECONDS if frames_per_pause else (), runners.items()):
        durations = []
        for frame in itertools.islice(itertools.cycle(frames), frames_per_pause):
            time.sleep(pause)
            durations.append(time_frame(runner, frame)[0])
        rows[name].setdefault("after_pause", {})[f"{pause:g}"] = summarize_durations(durations)
    return rows


def describe_frames(frames: FramesBySource) -> dict[str, Any]:
    height, width = np.median([frame.shape[:2] for frame in frames.values()], axis=0).astype(int).tolist()
    return {"count": len(frames), "median_size": [width, height]}


def _warm_up_runner(runner: Runner, frames: FramesBySource) -> dict[str, Any]:
    durations, box_counts = [], []
    for source, frame in frames.items():
        start_time = time.perf_counter()
        try:
            box_counts.append(runner(frame))
        except FrameError as error:
            raise error.with_path(source) from error
        durations.append(time.perf_counter() - start_time)
    return {
        "backend": runner.backend,
        "first_frame_ms": round(durations[0] * 1e3, 2),
        "frames_with_boxes": sum(map(bool, box_counts)),
    }
