"""Check and time the GPU path on the first GPU, and write one JSON report. Exits with status 1 if a step fails."""

import argparse
import os
import re
import sys
import time
from datetime import date
from pathlib import Path
from typing import Any

from flawline_bench.gpu.runner import StepResult, find_missing_modules, run_steps

_PACKAGE_NAMES = {
    "torch": "torch",
    "cupy": "CuPy",
    "numpy": "NumPy",
    "cv2": "OpenCV",
    "PIL": "Pillow",
    "pydantic": "pydantic",
}
_RESERVED_SECONDS = 15  # for interpreter start-up, and for terminating the last step


def main() -> None:
    start_time = time.monotonic()
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run only these steps")
    parser.add_argument("--minutes", type=float, default=8, help="the total timeout (default: 8)")
    parser.add_argument("--quick", action="store_true", help="smoke test on tiny inputs; targets are not measured")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/gpu-NAME.json")
    arguments = parser.parse_args()
    if missing_modules := find_missing_modules(list(_PACKAGE_NAMES)):
        packages = ", ".join(_PACKAGE_NAMES[module] for module in missing_modules)
        sys.exit(f"error: {sys.executable} cannot import {packages}; install them and rerun")

    from flawline_bench.gpu.steps import REPOSITORY_ROOT, StepFactory
    from flawline_bench.gpu.targets import evaluate_targets
    from flawline_bench.reporting.reports import write_report

    os.environ["FLAWLINE_CACHE"] = os.environ.get("FLAWLINE_CACHE") or str(REPOSITORY_ROOT / "build" / "cache")
    factory = StepFactory(arguments.quick)
    steps = {step.name: step for step in factory.create_steps()}
    if unknown_names := set(arguments.only or ()) - set(steps):
        parser.error(f"unknown step {min(unknown_names)!r}; the steps are {', '.join(steps)}")
    selected_steps = [step for name, step in steps.items() if name in ("machine", *(arguments.only or steps))]
    results: dict[str, StepResult] = {}
    report = {"date": date.today().isoformat(), "quick": arguments.quick, "targets": [], "steps": results}
    timeout = arguments.minutes * 60 - _RESERVED_SECONDS - (time.monotonic() - start_time)
    for name, result in run_steps(selected_steps, timeout):
        results[name] = result
        print(_format_step(name, result), flush=True)
        if results["machine"].get("gpus") == []:
            sys.exit(f"error: there is no GPU to check: {result['advice'][0]}")
        factory.best_tilings = result.get("winners", factory.best_tilings)
        report["targets"] = [
            target.to_gpu_check_json() for target in evaluate_targets({} if factory.quick else results)
        ]
        output_path = arguments.out or REPOSITORY_ROOT / "benchmarks" / "results" / _get_file_name(results["machine"])
        write_report(report, output_path, {f"{REPOSITORY_ROOT}/": "", f"{Path.home()}/": "~/"})

    step_lines, target_lines = map(_format_step, results, results.values()), map(_format_target, report["targets"])
    print("", *step_lines, "", *target_lines, f"\nWrote {output_path}", sep="\n")
    sys.exit(any(result["status"] not in ("passed", "skipped") for result in results.values()))


def _format_step(name: str, result: StepResult) -> str:
    message = " ".join((_find_first_error(result) or "").split())[:160]
    return f"{name:<16} {result['status']:<10} {result.get('seconds', 0):4.0f} s  {message}".rstrip()


def _find_first_error(node: Any) -> str | None:
    """Search the JSON value `node` depth-first for an error message."""
    if isinstance(node, dict):
        messages = [node[key] for key in ("error", "failure") if isinstance(node.get(key), str)]
        return messages[0] if messages else _find_first_error(list(node.values()))
    return next(filter(None, map(_find_first_error, node)), None) if isinstance(node, list) else None


def _format_target(row: dict[str, Any]) -> str:
    if row["figure"] is None:
        return f"{row['target']}: not measured"
    return f"{row['target']}: {row['figure']:g} ({row['by']}), {'meets' if row['met'] else 'misses'} {row['goal']:g}"


def _get_file_name(machine: StepResult) -> str:
    gpu_name = machine["gpus"][0]["name"].lower() if "gpus" in machine else "unknown"
    return "-".join(["gpu", *re.findall(r"\w+", gpu_name)]) + ".json"


if __name__ == "__main__":
    main()
