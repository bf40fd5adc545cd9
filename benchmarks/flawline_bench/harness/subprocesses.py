"""Times a subprocess, including its start-up."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flawline.errors import BackendError
from flawline_bench.harness import subprocess_main


@dataclass(frozen=True)
class ProcessRun:
    seconds: float
    first_result_seconds: float
    peak_mb: float | None  # None except on Linux
    result_lines: list[str]


@dataclass(frozen=True)
class Program:
    entry_point: str
    arguments: Sequence[object]
    result_prefix: str  # identifies the result lines on standard output
    environment: Mapping[str, str] = field(default_factory=dict)

    def time_process(self, expected_count: int) -> ProcessRun:
        """Run in an empty directory. Raise `BackendError` unless it succeeds and prints `expected_count` results."""
        command = [sys.executable, "-m", subprocess_main.__name__, self.entry_point, *map(str, self.arguments)]
        # Importing flawline_train sets this variable, which a baseline's users would not have. flawline sets it again.
        inherited = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
        env = {**inherited, "PYTHONUNBUFFERED": "1", **self.environment}
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as stderr:
            start_time = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, cwd=directory, env=env) as process:
                assert process.stdout
                lines = [(time.perf_counter(), line.decode(errors="replace")) for line in process.stdout]
            seconds = time.perf_counter() - start_time
            stderr.seek(0)
            log, _, peak_text = stderr.read().decode(errors="replace").partition(subprocess_main.PEAK_MEMORY_PREFIX)
        results = [(timestamp - start_time, line) for timestamp, line in lines if line.startswith(self.result_prefix)]
        if process.returncode or len(results) != expected_count:
            outcome = f"{len(results)} of {expected_count} results and exited with status {process.returncode}"
            raise BackendError(f"{self.entry_point} printed {outcome}: " + log.strip().rpartition("\n")[2])
        peak_mb = int(peak_text.split()[0]) * 1024 / 1e6 if peak_text else None
        return ProcessRun(seconds, results[0][0], peak_mb, [line for _, line in results])


def create_detect_program(bundle_path: Path, image_path: Path, *options: str, cache: Path | None = None) -> Program:
    return Program(
        "flawline.cli:main",
        ["detect", bundle_path.resolve(), image_path.resolve(), "--json", *options],
        '{"source"',
        {"FLAWLINE_CACHE": str(cache)} if cache else {},
    )


def summarize_runs(runs: Sequence[ProcessRun]) -> dict[str, Any]:
    peaks_mb = [run.peak_mb for run in runs if run.peak_mb]
    return {
        "runs": len(runs),
        "seconds": round(statistics.median(run.seconds for run in runs), 3),
        "first_result_s": round(statistics.median(run.first_result_seconds for run in runs), 3),
        "peak_mb": round(statistics.median(peaks_mb)) if peaks_mb else None,
    }
