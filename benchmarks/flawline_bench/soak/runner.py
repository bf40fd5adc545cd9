"""A long run of the station with injected faults, overload and reloads."""

import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from flawline.common.progress import track_progress
from flawline.errors import FlawlineError, require_extra
from flawline.line import Station
from flawline.line.storage.database import RECORDS_FILE_NAME
from flawline.loading import open_model
from flawline_bench.soak.instrumentation import BackendProbe
from flawline_bench.soak.load_generator import LoadGenerator
from flawline_bench.soak.verifier import VerdictVerifier

PARTS_PER_ROUND = 1000  # each round has a burst and a reload
MAX_GROWTH = {"memory_mb": 16, "threads": 0, "handles": 0}  # from the second quarter of the run to the last


def check_soak_report(report: dict[str, Any]) -> None:
    """Raise `FlawlineError` with the names of the failed checks, if there are any."""
    failed_checks = [name for name, count in report["errors"].items() if count]
    failed_checks += [name for name, growth in report["growth"].items() if growth > MAX_GROWTH[name]]
    if report["share_of_sound_parts_inspected"] < 0.95:
        failed_checks.append("share_of_sound_parts_inspected")
    if failed_checks:
        raise FlawlineError(f"the soak test failed these checks: {', '.join(failed_checks)}")


def run_soak(model: str, part_count: int, deadline_ms: float, device: str, seed: int) -> dict[str, Any]:
    with require_extra("bench"):
        import psutil

    probe, verifier, process = BackendProbe(), VerdictVerifier(part_count), psutil.Process()
    frames = open_model(model).golden().frames
    with probe.load_detector(model, device) as detector:
        samples = [(frame, detector(frame).verdict) for frame in frames]
    usage: dict[str, list[float]] = {name: [] for name in MAX_GROWTH}
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        with Station(
            model,
            verifier.record_verdict,
            load=probe.load_detector,
            device=device,
            deadline_ms=deadline_ms,
            hang_timeout_ms=4 * deadline_ms,
            last_id=65535,
            records={"folder": directory, "quota_mb": 20},
        ) as station:
            generator = LoadGenerator(station, model, probe, verifier, samples, random.Random(seed))
            round_count = max(4, part_count // PARTS_PER_ROUND)
            for round_index in track_progress(range(round_count), "Running the soak test"):
                generator.run_round(round_index, part_count * (round_index + 1) // round_count)
                usage["memory_mb"].append(round(process.memory_info().rss / 1e6, 1))
                usage["threads"].append(process.num_threads())
                usage["handles"].append(process.num_fds())
        verification = verifier.verify_verdicts(deadline_ms / 1000, Path(directory, RECORDS_FILE_NAME))
    medians = {name: [float(np.median(quarter)) for quarter in np.array_split(usage[name], 4)] for name in usage}
    return {
        "model": model,
        "backend": station.model.backend,
        "parts": verifier.sent_count,
        "deadline_ms": deadline_ms,
        "seed": seed,
        "injected": dict(sorted(generator.injection_counts.items())),
        "median_overload_in_bursts": round(float(np.median(generator.overload_factors)), 2),
        **verification,
        "median_in_each_quarter": medians,
        "growth": {name: round(values[3] - values[1], 1) for name, values in medians.items()},
        "seconds": round(time.monotonic() - start_time),
        "cpu_seconds": round(time.process_time() - start_cpu_time),
    }
