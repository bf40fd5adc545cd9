"""`make gpu-check` end to end on the emulated device, and its handling of failed steps."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("cupy")

from flawline_bench.gpu.runner import Step, run_steps
from flawline_bench.gpu.targets import evaluate_targets

REPOSITORY_ROOT = Path(__file__).parents[2]

# memcheck runs its program on the emulated device. racecheck reports a hazard.
STUB_SANITIZER = """#!/bin/sh
[ "$2" = racecheck ] && echo "========= RACECHECK SUMMARY: 1 hazard in $PWD/kernels" && exit 1
shift 8; python=$1; shift
exec "$python" tests/support/emulation/run_module.py "$@"
"""


def run_gpu_check(python, arguments, **environment):
    command = ["make", "--silent", "gpu-check", f"PYTHON={python}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_all_steps_on_the_emulated_device_without_optional_packages(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(STUB_SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    python = f"{sys.executable} tests/support/emulation/run_module.py"
    arguments = f"--quick --minutes 60 --out {tmp_path}/report.json"
    process = run_gpu_check(python, arguments, PATH=f"{tmp_path}:{os.environ['PATH']}", FLAWLINE_CACHE="")
    assert "Wrote" in process.stdout, process.stderr
    report = json.loads(text := (tmp_path / "report.json").read_text())
    steps = report["steps"]
    statuses = {name: step["status"] for name, step in steps.items() if step["status"] != "skipped"}
    passing = ["machine", "kernels", "pipeline", "sweep", "race", "ahf", "fsnb", "swift", "torch.compile", "memcheck"]
    assert statuses == dict.fromkeys(passing, "passed") | {"racecheck": "failed"}, process.stdout + process.stderr
    assert process.returncode and "1 hazard" in steps["racecheck"]["output"][-1] and str(REPOSITORY_ROOT) not in text
    assert "requires tensorrt" in steps["tensorrt-ahf"]["error"]
    assert steps["pipeline"]["backend"].endswith("8 kernel layers") and steps["sweep"]["winners"]
    assert [row["figure"] for row in report["targets"]] == [None] * 9
    measured_names = [target.name for target in evaluate_targets(steps) if target.value]
    assert len(measured_names) == 5 and "torch.compile" in measured_names[0]  # all except cuDNN and Ultralytics


def test_missing_gpu_is_an_error_and_no_report_is_written(tmp_path):
    process = run_gpu_check(sys.executable, f"--out {tmp_path}/report.json", CUDA_VISIBLE_DEVICES="")
    assert process.returncode and "error: there is no GPU to check" in process.stderr
    assert not list(tmp_path.iterdir())


def test_missing_packages_are_listed_before_any_step():
    stderr = run_gpu_check(f"{sys.executable} -S", "").stderr
    assert "cannot import torch, CuPy, NumPy, OpenCV, Pillow, pydantic" in stderr


def test_steps_continue_after_an_exception_a_crash_and_a_timeout():
    steps = [
        Step("exception", lambda: 1 / 0, 100),
        Step("crash", lambda: os.kill(os.getpid(), signal.SIGKILL), 100),
        Step("hang", lambda: time.sleep(600), 1),
        Step("missing module", dict, 100, ("numpy", "missing_a|missing_b")),
        Step("failure", lambda: {"passed": False, "error": "off by one"}, 100),
        Step("success", lambda: {"value": 3}, 100),
    ]
    results = dict(run_steps(steps, 60))
    statuses = [result["status"] for result in results.values()]
    assert statuses == ["failed", "crashed", "timed out", "skipped", "failed", "passed"]
    assert "division by zero" in results["exception"]["error"]
    assert (results["missing module"]["error"], results["success"]["value"]) == ("requires missing_a or missing_b", 3)


def test_targets_use_only_runners_that_passed_and_were_timed():
    def create_result(fps, is_flawline):
        return {"ours": is_flawline, "host frame": {"fps": fps}, "GPU array": {"fps": 9e9}}

    failure = {"passed": False, "error": "fails the parity check"}
    speedups = {"a": 4, "b": 2.5}
    layers = [{"layer": name, "passed": True, "target": 3, "speedup": speedup} for name, speedup in speedups.items()]
    runners = {"eager": create_result(900, True), "incorrect": failure, "baseline": create_result(400, False)}
    steps = {
        "race": {"layers": layers},
        "torch.compile": {"contenders": runners},
        "ultralytics": {"contenders": {"eager": create_result(2000, True), "baseline": failure}},
        "fsnb": {"status": "timed out"},
    }
    rows = [target.to_gpu_check_json() for target in evaluate_targets(steps)]
    assert [row["figure"] for row in rows] == [None, None, 2.5, 2.25, None, 900, 900, None, None]
    assert [row.get("met") for row in rows] == [None, None, False, True, None, False, True, None, None]
    assert rows[2] == {"target": "the slowest HAM, times cuDNN", "goal": 3, "figure": 2.5, "met": False, "by": "b"}
