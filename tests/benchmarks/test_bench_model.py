"""`flawline bench model` and `bench tables`, and the computation of their metrics."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

from flawline.errors import BackendError, ParityError
from flawline.images import read_image, write_image
from flawline_bench.harness.runners import Runner, check_logits
from flawline_bench.harness.subprocesses import Program
from flawline_bench.reporting.reports import read_report_as_markdown
from flawline_bench.reporting.tables import replace_block
from flawline_bench.suites import latency
from support.stub_model import write_stub_bundle

REPOSITORY_ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/results"


def test_bench_model_writes_metrics_tables_and_plot(cli, trained_bundle, simulated_data, monkeypatch, tmp_path):
    monkeypatch.setattr(latency, "PAUSE_SECONDS", (0.01,))
    model_path, output_path = tmp_path / "검사 a|b $^$", tmp_path / "new" / "report.json"
    model_path.symlink_to(trained_bundle)
    options = ["--images", simulated_data / "images", "--data", simulated_data, "--seconds", 0, "--out", output_path]
    stdout = cli.get_stdout("bench", "model", model_path, *options)
    report = json.loads(output_path.read_bytes())
    row, startup_row = report["latency"][f"{model_path}, CPU"], report["starts"][f"{model_path}, cpu"]
    scores = cli.get_json("eval", trained_bundle, simulated_data)
    assert row["accuracy"]["map50"] == round(scores["map50"], 3)
    assert 0 < row["frames_with_boxes"] < report["frames"]["count"] == row["frame"]["calls"] == 32
    assert all(0 < stage_ms < row["frame"]["p50_ms"] for stage_ms in row["stages_ms"].values())
    assert row["after_pause"]["0.01"]["calls"] == 3 and 30 < startup_row["peak_mb"] < 400
    assert "openvino" in report["machine"]["versions"]
    assert stdout == output_path.with_suffix(".md").read_text("utf-8") == cli.get_stdout("bench", "tables", output_path)
    assert r"검사 a\|b" in stdout
    assert read_image(output_path.with_suffix(".png")).std() > 0


def test_invalid_input_is_reported_and_no_file_is_written(cli, tmp_path):
    bundle_path, blank_path, document_path = tmp_path / "stub", tmp_path / "blank.png", tmp_path / "notes.md"
    output_path = tmp_path / "report.json"
    write_stub_bundle(bundle_path)
    write_image(blank_path, np.zeros((64, 64), np.uint8))
    (tmp_path / "empty").mkdir()
    (tmp_path / "other.onnx").touch()
    document_path.write_text("original")
    for arguments, pattern in [
        (["model", bundle_path, "--images", blank_path, "--out", output_path], "blank.png: .*verdict is fault.*blank"),
        (["model", bundle_path, "--images", tmp_path / "empty"], "empty: contains no"),
        (["model", bundle_path, "--images", tmp_path / "missing"], "missing"),
        (["model", tmp_path / "other.onnx"], "--images"),
        (["model", bundle_path, "--split", "split.csv"], "add --data"),
        (["model", bundle_path, "--out", document_path], "ends in .json"),
        (["tables", bundle_path / "manifest.json", "--into", document_path], "not a report"),
        (["tables", RESULTS_DIRECTORY / "peers.json", "--into", document_path], "no block named peers"),
    ]:
        assert re.match(f"error: .*{pattern}", cli.get_error("bench", *arguments))
    assert document_path.read_text() == "original" and not output_path.exists()


def test_steady_state_latency_excludes_first_frame_and_pauses(monkeypatch):
    class StubRunner(Runner):
        """A call takes 4 ms, or 50 ms if it is the first or follows a pause."""

        backend, current_time, is_cold = "stub", 0.0, True

        def __call__(self, frame):
            self.current_time, self.is_cold = self.current_time + (0.05 if self.is_cold else 0.004), False
            return int(frame.any())

        def simulate_sleep(self, seconds):
            self.current_time, self.is_cold = self.current_time + seconds, True

        def stream_frames(self, frames):
            self.current_time += 0.002 * len(frames)

        def get_stage_seconds(self):
            return 0.001, 0.0025

    runner = StubRunner()
    monkeypatch.setattr(time, "perf_counter", lambda: runner.current_time)
    monkeypatch.setattr(time, "sleep", runner.simulate_sleep)
    frames = {"defective": np.ones((2, 2)), "good": np.zeros((2, 2))}
    row = latency.measure_latency({"stub": runner}, frames, seconds=1, frames_per_pause=2)["stub"]
    assert (row["first_frame_ms"], row["frame"]["max_ms"], row["stream_fps"]) == (50, 4, 500)
    assert row["stages_ms"] == {"before": 1, "network": 2.5, "after": 0.5, "outside": 1.5}
    assert [timing["p50_ms"] for timing in row["after_pause"].values()] == [50, 50]


def test_program_isolates_memory_and_environment_and_checks_result_count(tmp_path, monkeypatch):
    source = "import os\ndef main(): print('result', os.environ.get('THP_MEM_ALLOC_ENABLE'), len(b'x' * 50_000_000))"
    (tmp_path / "child.py").write_text(source)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")
    program, parent_buffer = Program("child:main", [], "result", {"PYTHONPATH": str(tmp_path)}), b"x" * 100_000_000
    run = program.time_process(1)
    assert run.result_lines == ["result None 50000000\n"] and 50 < run.peak_mb < len(parent_buffer) / 1e6
    with pytest.raises(BackendError, match="1 of 2 results"):
        program.time_process(2)
    with pytest.raises(BackendError, match="status 1: ModuleNotFoundError"):
        Program("missing:main", [], "result").time_process(1)


def test_documented_tables_match_stored_results():
    document = (REPOSITORY_ROOT / "docs/benchmarks.md").read_text("utf-8")
    block_names = re.findall(r"^<!-- /(.+) -->", document, re.MULTILINE)
    assert block_names
    for name in block_names:
        assert replace_block(document, name, read_report_as_markdown(RESULTS_DIRECTORY / f"{name}.json")) == document


@pytest.mark.parametrize("error", [0.15, np.nan])
def test_logit_check_fails_on_one_incorrect_frame(error):
    expected = np.zeros((8, 20, 2), np.float32)
    actual = expected + 0.05
    assert check_logits(actual, expected, "fp16") == pytest.approx(0.05)
    actual[5] = error
    with pytest.raises(ParityError):
        check_logits(actual, expected, "fp16")
