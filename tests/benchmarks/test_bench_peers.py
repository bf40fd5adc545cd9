"""The benchmarks against Ultralytics and the papers, at tiny sizes."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from flawline.errors import ConfigError, ParityError
from flawline_bench.baselines.ultralytics import latency, processes, training
from flawline_bench.baselines.ultralytics.inputs import BenchmarkInputs
from flawline_bench.baselines.ultralytics.networks import UltralyticsBaseline
from flawline_bench.harness.environment import count_usable_cores, describe_machine
from flawline_bench.harness.subprocesses import Program
from flawline_bench.reporting.tables import format_markdown
from flawline_bench.suites import papers
from flawline_bench.suites.accuracy import read_quoted_accuracy
from flawline_train.data.loader import load_dataset

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="Ultralytics is not installed"),
    pytest.mark.filterwarnings("ignore"),
]
INPUT_SIZE = 64


@pytest.fixture(autouse=True)
def isolated_environment():
    """Fails the test on a DNS lookup, and restores the environment variables and PyTorch's thread count."""
    thread_count = torch.get_num_threads()
    with (
        mock.patch.dict(os.environ, OMP_WAIT_POLICY="PASSIVE"),  # spinning threads slow subprocesses on busy cores
        mock.patch("socket.getaddrinfo", side_effect=pytest.fail.Exception) as lookup,
    ):
        yield
    torch.set_num_threads(thread_count)
    lookup.assert_not_called()


@pytest.fixture
def distinct_runs(monkeypatch):
    """A list of (program, run). An identical program reuses its run, because importing torch takes seconds."""
    time_process, runs = Program.time_process, []

    def time_process_once(program, expected_count):
        for previous_program, run in runs:
            if previous_program == program:
                return run
        runs.append((program, run := time_process(program, expected_count)))
        return run

    monkeypatch.setattr(Program, "time_process", time_process_once)
    return runs


@pytest.fixture
def inputs(simulated_data, trained_bundle, monkeypatch):
    """The trained swift model substitutes for ahf."""
    inputs = BenchmarkInputs(simulated_data, None, INPUT_SIZE, swift=str(trained_bundle))
    export_model = inputs.export_flawline_model
    monkeypatch.setattr(inputs, "export_flawline_model", lambda name, *precision: export_model("swift", *precision))
    return inputs


def format_report(report):
    return format_markdown(report | {"machine": describe_machine() | {"other_load": None}})


def test_baselines_are_checked_for_parity_and_timed(inputs, monkeypatch, tmp_path):
    baselines = {name: config for name, config in latency.BASELINES.items() if "v8" in name}
    monkeypatch.setattr(latency, "BASELINES", baselines)
    monkeypatch.setattr(latency, "TARGET_INPUT_SIZE", INPUT_SIZE)
    quote_path = tmp_path / "quote.toml"
    quote_path.write_text(
        f'contender = "{latency.YOLOV8N}"\nsize = {INPUT_SIZE}\nmap50 = 0.5\nmap50_95 = 0.25\nmethod = "manual"'
    )
    report = latency.benchmark_latency(inputs, 0, quote=read_quoted_accuracy(quote_path, list(baselines), INPUT_SIZE))
    baseline_count = report["latency"][latency.YOLOV8N]["frames_with_boxes"]
    flawline_count = report["latency"][latency.SAME_NETWORK]["frames_with_boxes"]
    assert 0 < baseline_count < 32 and abs(baseline_count - flawline_count) <= 3
    assert len(report["targets"]) == 6 and "| 0.500 | 0.250 | Quoted: manual |" in format_report(report)
    with pytest.raises(ConfigError, match="measured at 64 px"):
        read_quoted_accuracy(quote_path, list(baselines), 640)

    images, expected = inputs.create_baseline("yolov8n").load_reference()
    swapped_logits, constant_logits = expected[::-1], expected * 0 + expected.mean()
    for int8, logits in (False, swapped_logits), (True, constant_logits):
        monkeypatch.setattr(UltralyticsBaseline, "load_reference", lambda _, logits=logits: (images, logits))
        with pytest.raises(ParityError, match="differs from its PyTorch model"):
            latency.load_openvino_runner(inputs.create_baseline("yolov8n"), int8)


def test_model_of_another_architecture_raises_config_error(simulated_data, trained_bundle):
    with pytest.raises(ConfigError, match="not an 8-bit ahf model"):
        BenchmarkInputs(simulated_data, None, INPUT_SIZE, ahf=str(trained_bundle))


def test_targets_compare_with_the_best_baseline():
    latencies_ms = dict(zip(latency.BASELINES, (24, 16, 20, 12), strict=True))
    latencies_ms |= {"swift INT8": 4, "swift": 6, "ahf": 30, latency.SAME_NETWORK: 20}
    rows = {
        name: {"frame": {"p50_ms": p50_ms}, "stream_fps": 1200 / p50_ms, "stages_ms": {"outside": p50_ms / 100}}
        for name, p50_ms in latencies_ms.items()
    }
    outcomes = [(target.value, target.is_met) for target in latency.evaluate_targets(rows)]
    assert outcomes == [(3, False), (2, True), (1.2, True), (1.2, False), (0.8, False), (0.3, True)]

    values = {processes.AHF: 1, processes.YOLO_DEFAULTS: 5, processes.YOLO_OPENVINO: 2}
    rows = {name: dict.fromkeys(("seconds", "first_result_s", "peak_mb"), value) for name, value in values.items()}
    assert [target.value for target in processes.evaluate_targets(rows, rows, 1000)] == [5, 2, 2]
    assert [target.value for target in processes.evaluate_targets(rows, rows, 100)] == [2, 2]


def test_each_detect_row_times_its_own_program(inputs, distinct_runs):
    report = processes.benchmark_processes(inputs, image_count=2, start_count=1)
    assert all(0 < row["first_result_s"] < row["seconds"] for row in report["starts"].values())
    assert format_report(report).count("| yolo predict") == 3

    programs, runs = zip(*distinct_runs, strict=True)
    startup_names = processes.AHF, processes.YOLO_DEFAULTS, processes.YOLO_OPENVINO, processes.AHF_EMPTY_CACHE
    rows = [*(report["starts"][name] for name in startup_names), *report["folders"].values()]
    assert [row["seconds"] for row in rows] == [round(run.seconds, 3) for run in runs]
    assert [len(run.result_lines) for run in runs] == [1, 1, 1, 1, 2, 2]
    ahf, yolo_defaults, yolo_openvino, ahf_empty_cache = programs[:4]
    assert yolo_defaults.arguments[2].endswith(".pt") and yolo_openvino.arguments[2].endswith("_openvino_model")
    assert not ahf.environment and Path(ahf_empty_cache.environment["FLAWLINE_CACHE"]).name == "cache-0"


def test_each_training_row_runs_its_own_settings_and_excludes_warmup(simulated_data, distinct_runs):
    dataset = load_dataset(simulated_data)
    report = training.benchmark_training(dataset, INPUT_SIZE, batch_size=2, step_count=2, epoch_count=1, round_count=2)
    rows, core_count = report["training"], count_usable_cores()
    expected_settings = {
        training.FULL_FRAME: ("train_flawline", 1, None),
        training.YOLO_TUNED: ("train_ultralytics", None, core_count),
        training.DEFAULT_CROP: ("train_flawline", None, None),
        training.YOLO_DEFAULTS: ("train_ultralytics", None, None),
    }
    for (name, expected), (program, run) in zip(expected_settings.items(), distinct_runs, strict=True):
        settings = json.loads(program.arguments[0])
        assert (program.entry_point.split(":")[1], settings.get("crop"), settings.get("threads")) == expected
        _, throughput = json.loads(run.result_lines[0].removeprefix(program.result_prefix))["throughputs"]
        assert rows[name]["epochs"] == [round(throughput, 2)] * 2
    assert rows[training.YOLO_TUNED]["threads"] == core_count
    baseline = max(rows[name]["images_per_second"] for name in (training.YOLO_DEFAULTS, training.YOLO_TUNED))
    speedup = rows[training.FULL_FRAME]["images_per_second"] / baseline
    assert f"| 2x | {round(speedup, 3):.2f}x |" in format_report(report)


def test_paper_row_has_metrics_or_a_skip_reason():
    labels = "YOLOv5", "YOLOv8-AHF", "CenterNet"
    rows = [row for paper in papers.PAPERS.values() for row in paper.rows if row.label in labels][:3]
    report = papers.benchmark_paper(replace(papers.PAPERS["ahf"], rows=rows), INPUT_SIZE, 0, 2)
    yolov5, ahf, centernet = report["rows"]
    assert ahf["paper_fps"] == 65.55 and ahf["pytorch"]["calls"] == ahf["deployed"]["calls"] == 2
    assert yolov5["parameters"] == 2_503_919 and yolov5["deployed"]["fps"] > 0  # the paper's parameter count
    assert "pytorch" not in centernet and centernet["why_not"] in format_report({"papers": {"ahf": report}})


def test_first_ultralytics_import_prints_nothing_to_stdout(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path))
    script = "from flawline_bench.baselines.ultralytics.offline import import_ultralytics; import_ultralytics()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == ""
