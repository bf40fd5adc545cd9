"""Interleaved timing and its summaries."""

import time
from collections import Counter
from functools import partial

from flawline_bench.harness.runners import Runner
from flawline_bench.harness.timing import Schedule, summarize_durations, time_interleaved
from flawline_bench.harness.workloads import Workload, time_single_frames


def test_calls_are_interleaved_and_warmup_is_excluded(monkeypatch):
    clock, call_order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def advance_clock(name, seconds):
        clock[0] += seconds if name in call_order else 100
        call_order.append(name)

    calls = {"fast": partial(advance_clock, "fast", 0.25), "slow": partial(advance_clock, "slow", 0.75)}
    summary = summarize_durations(time_interleaved(calls, Schedule(20))["slow"], frames_per_call=10)
    assert summary == {"p50_ms": 75, "p99_ms": 75, "max_ms": 75, "fps": 13.33, "calls": 20}
    assert set(Counter(zip(call_order[::2], call_order[1::2], strict=True))) == {("fast", "slow"), ("slow", "fast")}


def test_single_frame_timing_excludes_warmup_rounds(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class StubRunner(Runner):
        def __call__(self, frame_seconds):
            clock[0] += frame_seconds

    workloads = {"stub": Workload(StubRunner(), [9, 9, 0.25, 0.25, 0.25, 0.25])}
    summaries = time_single_frames(workloads, Schedule(0, min_rounds=2, warmup_rounds=1), frames_per_round=2)
    assert summaries == {"stub": {"frame": {"p50_ms": 250, "p99_ms": 250, "max_ms": 250, "fps": 4, "calls": 4}}}


def test_summary_reports_median_and_tail_latency():
    summary = summarize_durations([milliseconds / 1000 for milliseconds in (900, *range(1, 101))])
    assert summary == {"p50_ms": 51, "p99_ms": 100, "max_ms": 900, "fps": 19.61, "calls": 101}
