"""Runs each step in its own process: a CUDA error invalidates the entire process, and a hung kernel never returns."""

import importlib.util
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

StepResult = dict[str, Any]  # JSON-serializable; the step fails if "passed" is false


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[[], StepResult]
    time_weight: int  # relative to the other steps
    required_modules: tuple[str, ...] = ()  # "a|b" requires either
    required_program: str | None = None  # on the PATH

    @property
    def missing_requirements(self) -> list[str]:
        programs = [self.required_program] if self.required_program and not shutil.which(self.required_program) else []
        return find_missing_modules(self.required_modules) + programs


def find_missing_modules(names: Sequence[str]) -> list[str]:
    return [name for name in names if not any(map(importlib.util.find_spec, name.split("|")))]


def run_steps(steps: Sequence[Step], total_timeout: float) -> Iterator[tuple[str, StepResult]]:
    """Yield each step's name and result, with a "status". `total_timeout` is in seconds.

    A step's timeout counts its weight twice, so it may exceed its fraction but leaves time for the remaining steps.
    """
    deadline = time.monotonic() + total_timeout
    for index, step in enumerate(steps):
        if requirements := step.missing_requirements:
            yield step.name, {"status": "skipped", "error": f"requires {', '.join(requirements).replace('|', ' or ')}"}
            continue
        start_time, weight = time.monotonic(), 2 * step.time_weight
        remaining_weight = sum(queued.time_weight for queued in steps[index + 1 :] if not queued.missing_requirements)
        result = _run_in_subprocess(step.function, (deadline - start_time) * weight / (weight + remaining_weight))
        yield step.name, {"status": result.pop("status"), "seconds": round(time.monotonic() - start_time, 1), **result}


def capture_errors(function: Callable[[], StepResult]) -> StepResult:
    """Convert an exception to a failed result. The traceback contains local paths, so it is printed, not stored."""
    try:
        return function()
    except Exception as error:
        traceback.print_exc()
        return {"passed": False, "error": f"{type(error).__name__}: {error}"}


def combine_results(key: str, results: dict[str, StepResult]) -> StepResult:
    return {"passed": all(result.get("passed", True) for result in results.values()), key: results}


def _run_in_subprocess(function: Callable[[], StepResult], timeout: float) -> StepResult:
    """Forking avoids importing torch in each step. It is safe because this process never initializes CUDA."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(function, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(max(timeout, 0)):
            return {"status": "timed out", "error": f"killed after {timeout:.0f} s; increase --minutes, or pass --only"}
        result = receiver.recv()
        return {"status": "passed" if result.pop("passed", True) else "failed", **result}
    except EOFError:
        child.join(5)
        return {"status": "crashed", "error": f"the step's process exited with code {child.exitcode}"}
    finally:
        assert child.pid
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # includes the compilers and tools that it started
        child.kill()
        child.join(5)
        receiver.close()


def _run_child(function: Callable[[], StepResult], sender: Connection) -> None:
    os.setsid()
    result = capture_errors(function)
    sys.stdout.flush()
    sender.send(result)
