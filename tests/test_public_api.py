"""Every name that README.md, docs/ and examples/ show to users, checked against the product. None may be renamed.

Names are written as space-separated strings. The product may have more names than are listed.
"""

import csv
import http.client
import inspect
import io
import json
import pkgutil
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing, redirect_stderr, redirect_stdout
from itertools import product
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from simulated_plc import SimulatedPlc

from flawline import Detector, FlawlineError, RawFrame, Rules, Verdict, cli
from flawline.images import write_image
from flawline.line import Alarm, Cause, Station
from flawline.loading import open_model
from support.line_helpers import wait_until

REPOSITORY_ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 120


def assert_has_names(actual_names, expected_names):
    actual_names = set(actual_names)
    missing_names = [name for name in expected_names.split() if name not in actual_names]
    assert not missing_names, f"{missing_names} not found in {sorted(actual_names)}"


def assert_has_attributes(instance, expected_names):
    for name in expected_names.split():
        attrgetter(name)(instance)


def list_paths(directory):
    return [path.relative_to(directory).as_posix() for path in directory.rglob("*")]


def run_command(name, *arguments, expected_status=0):
    """Run `flawline NAME ARGUMENTS` in this process, and return its `stdout` and `stderr`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        cli.run_cli_command(cli.load_command(name), list(map(str, arguments)))
    assert exit_info.value.code == expected_status, stderr.getvalue()
    return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())


def run_json_command(*arguments, **options):
    return json.loads(run_command(*arguments, "--json", **options).stdout)


def run_process(*arguments):
    return subprocess.run(arguments, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def golden_frames(trained_bundle):
    """Defective and good frames, alternating."""
    return open_model(trained_bundle).golden().frames


@pytest.fixture(scope="module")
def detector(trained_bundle):
    with Detector(trained_bundle, "cpu") as detector:
        yield detector


# Python API

IMPORTS = {
    "flawline": "Detector FlawlineError RawFrame Result Rules Verdict read_image",
    "flawline.errors": "BackendError ParityError",
    "flawline.images": "write_image",
    "flawline.line": "Alarm Cause Inspection Part Station StationError",
    "flawline.loading": "open_model",
}
# The leading parameters, in order.
PARAMETERS = {
    "flawline:Detector": "model device fit rules golden threads",
    "flawline:Detector.__call__": "self frame",
    "flawline:Detector.submit": "self frame",
    "flawline:Detector.stream": "self frames",
    "flawline:Detector.batch": "self frames",
    "flawline:Detector.lend": "self shape dtype",
    "flawline:RawFrame": "data width height pixel_format pitch",
    "flawline:Result.detections": "self classes",
    "flawline.line:Station": "model on_verdict",
    "flawline.line:Station.trigger": "self part_id",
    "flawline.line:Station.push": "self frame part",
    "flawline.line:Station.fault": "self reason part",
    "flawline.line:Station.reload": "self model",
}
CAUSES = "missed_trigger out_of_sequence no_frame dropped late frozen bad_frame overflow backend stopping plc_link"
ALARMS = "backend source plc records images drift reload callback printing disk"
DETECTION_KEYS = "box score class"
INSPECTION_KEYS = "part time verdict cause reason detections latency_ms source model_checksum backend"


@pytest.mark.parametrize("module_name", IMPORTS)
def test_imports(module_name):
    assert_has_attributes(pkgutil.resolve_name(module_name), IMPORTS[module_name])


@pytest.mark.parametrize("name", ["errors:BackendError", "errors:ParityError", "line:StationError"])
def test_exceptions_derive_from_flawline_error(name):
    assert issubclass(pkgutil.resolve_name(f"flawline.{name}"), FlawlineError)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    expected = PARAMETERS[name].split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(expected)] == expected


def test_detector_and_result_members(detector, golden_frames):
    assert_has_attributes(detector, "submit stream batch lend close classes backend depth failure")
    result = detector(golden_frames[0])
    assert_has_attributes(result, "verdict reason boxes scores class_ids overflow")
    assert_has_attributes(result.stats, "brightness contrast peak sharpness")
    assert_has_names(result.detections(detector.classes)[0], DETECTION_KEYS)


def test_station_and_inspection_members(trained_bundle, golden_frames):
    with Station(trained_bundle, print, deadline_ms=60_000, records={"folder": "records"}) as station:
        assert_has_attributes(station, "trigger push fault reload close ready failure alarms.messages")
        inspection = station.push(golden_frames[0], station.trigger(1), copy=False).wait()
    assert_has_attributes(inspection, "part_id verdict cause reason result.boxes latency")
    assert_has_names(inspection.as_dict(), INSPECTION_KEYS)


@pytest.mark.parametrize("name", ["magnetic-tile", "magnetic-tile-swift"])
def test_bundled_model_names_and_bundle_members(name):
    bundle = open_model(name)
    assert_has_attributes(bundle, "path manifest.training_frames")
    assert_has_attributes(bundle.golden(), "frames")


def test_verdicts():
    assert {verdict.name: verdict for verdict in Verdict} == {"PASS": "pass", "REJECT": "reject", "FAULT": "fault"}


def test_causes_and_their_codes():
    for code, name in enumerate(CAUSES.split(), start=1):
        assert (Cause[name.upper()], Cause(name).code) == (name, code)


def test_alarms_and_their_bits():
    for bit, name in enumerate(ALARMS.split()):
        assert Alarm[name.upper()] == bit


def test_pixel_formats(detector):
    bits_per_pixel = {"Mono12p": 12, "Mono12Packed": 12, "RGB8": 24, "BGR8": 24, "RGBa8": 32, "BGRa8": 32}
    for prefix, bit_depth in product(["Mono", "BayerRG", "BayerGR", "BayerGB", "BayerBG"], [8, 10, 12, 16]):
        bits_per_pixel[f"{prefix}{bit_depth}"] = 8 if bit_depth == 8 else 16
    for name, bit_count in bits_per_pixel.items():
        assert detector(RawFrame(bytes(128 * 128 * bit_count // 8), 128, 128, name)).stats.peak == 0, name
    with pytest.raises(FlawlineError, match="Mono9"):
        detector(RawFrame(bytes(128 * 128), 128, 128, "Mono9"))


@pytest.mark.parametrize(("device", "fit"), [("auto", "tile"), ("cpu", "resize")])
def test_detector_choices_and_rules_keys(trained_bundle, golden_frames, device, fit):
    rules = {
        "pixels_per_mm": 12.5,
        "ignore": [[0, 0, 128, 2]],
        "classes": {
            "scratch": {"min_size_mm": 1000},
            "pit": {"min_size_px": 1, "allowed": 100},
            "stain": {"ignore": [[0, 0, 128, 128]]},
        },
    }
    with Detector(trained_bundle, device, fit=fit, rules=Rules(**rules)) as detector:
        result = detector(golden_frames[0])
    assert len(result.boxes) and result.verdict == "pass"


def test_logger_name(trained_bundle, caplog):
    with Station(trained_bundle) as station:
        with pytest.raises(FlawlineError):
            station.reload("missing-bundle")
        wait_until(lambda: "missing-bundle" in caplog.text)
    logger_names = {record.name for record in caplog.records if "missing-bundle" in record.getMessage()}
    assert {name.partition(".")[0] for name in logger_names} == {"flawline"}


# Commands, flags and the build

DATASET_FLAGS = "--split --good --parts"
EXPORT_FLAGS = "--out --size --fp16 --fp32 --int8 --calibration --golden --json"
FLAGS = {
    "demo": "--out",
    "detect": "--json --out --device --fit --rules --golden --threads",
    "doctor": "--json",
    "line": "--replay --json",
    "data check": f"{DATASET_FLAGS} --bit-depth --size --sheet --json",
    "data split": "--out --good --parts",
    "data synth": f"{DATASET_FLAGS} --bit-depth --out --count --points --seed",
    "data simulate": "--count --seed",
    "train": f"{DATASET_FLAGS} --bit-depth --out --model --size --epochs --batch --recipe --init --teacher "
    "--tile-scale --seed",
    "eval": f"{DATASET_FLAGS} --side --report --rules --device --fit --json",
    "calibrate": f"{DATASET_FLAGS} --max-escape --confidence --out --unproven --side --rules --device --fit --json",
    "models": "--classes --channels --variants --json",
    "ablate": f"{DATASET_FLAGS} --bit-depth --out --size --epochs --seeds --recipe",
    "export": EXPORT_FLAGS,
    "build": f"{EXPORT_FLAGS} --plugins --plugin-library --batch --gpu",
    "bench model": "--images --data --split --fit --seconds --pauses --out --json",
    "bench peers": "--split --size --ahf --swift --seconds --accuracy --quote --out --json",
    "bench detect": "--split --size --ahf --images --starts --out --json",
    "bench train": "--split --size --batch --steps --epochs --rounds --out --json",
    "bench papers": "--only --size --seconds --rounds --out --json",
    "bench tables": "--into",
    "bench soak": "--parts --deadline-ms --device --seed --out",
    "bench overhead": "--parts --pauses --device --out",
}
GPU_CHECK_STEPS = (
    "machine kernels pipeline bundled-models tests sweep race ahf fsnb swift torch.compile memcheck racecheck "
    "tensorrt-ahf tensorrt-fsnb tensorrt-swift tensorrt-build ultralytics ultralytics-swift station training"
)


def list_flags(command_name):
    name, _, subcommand_name = command_name.partition(" ")
    if subcommand_name:
        command = typer.main.get_command(cli.load_command(name)).commands[subcommand_name]
    else:
        app = typer.Typer()
        app.command()(cli.load_command(name))
        command = typer.main.get_command(app)
    return [flag for parameter in command.params for flag in parameter.opts]


def split_words(text):
    return re.findall(r"[\w.-]+", text)


@pytest.mark.parametrize("command_name", FLAGS)
def test_commands_and_flags(command_name):
    assert_has_names(list_flags(command_name), FLAGS[command_name])


@pytest.mark.parametrize("choice", ["auto", "all", "none"])
def test_plugins_choices(choice):
    """An unknown choice is a usage error, with status 2."""
    run_command("build", "missing-model", "--plugins", choice, expected_status=1)


def test_build_engine_script():
    process = run_process(sys.executable, "build_engine.py", "--help")
    assert_has_names(split_words(re.sub(r"\x1b\[[\d;]*m", "", process.stdout)), "--fp16 --golden")


@pytest.mark.parametrize("name", ["check", "sweep", "race", "floors", "adopt"])
def test_kernel_commands(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kernels", name, "--help"])
    monkeypatch.delitem(sys.modules, "flawline_bench.kernels.__main__", raising=False)  # or runpy warns
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("flawline_bench.kernels", run_name="__main__")
    assert exit_info.value.code == 0
    if name != "adopt":
        assert_has_names(split_words(capsys.readouterr().out), "--size")


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_targets(target):
    process = run_process("make", "--dry-run", target)
    assert process.returncode == 0, process.stderr
    assert ".venv/bin/" in process.stdout  # a .PHONY name with no rule also exits with 0


def test_gpu_check_flags_and_steps():
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}"]
    assert_has_names(split_words(run_process(*command, "ARGS=--help").stdout), "--only --minutes --quick")
    # An unknown step runs nothing, and its error lists the steps.
    assert_has_names(split_words(run_process(*command, "ARGS=--only unknown-step").stderr), GPU_CHECK_STEPS)


def test_distribution_name_script_and_extras():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["name"] == "flawline"
    assert callable(pkgutil.resolve_name(project["scripts"]["flawline"]))
    assert_has_names(project["entry-points"]["flawline.commands"], " ".join(name.split()[0] for name in FLAGS))
    extras = "train export line bench cu12 cu13 rtx rtx-cu12 tensorrt tensorrt-cu12"
    assert_has_names(project["optional-dependencies"], extras)


def test_cmake_targets_header_and_tensorrt_root():
    """Read as text, since configuring needs nvcc and the plugin target needs TensorRT's headers."""
    source = (REPOSITORY_ROOT / "CMakeLists.txt").read_text("utf-8")
    assert_has_names(re.findall(r"add_library\((\w+)", source), "flawline_kernels flawline_plugins")
    assert "${TENSORRT_ROOT}" in source and "ENV TENSORRT_ROOT" in source
    kernel_directory = Path(pkgutil.resolve_name("flawline_kernels").__file__).parent
    assert_has_names(list_paths(kernel_directory), "plugin/layers.h cuda/tilings.inc")


def test_example_files():
    names = "embed.py flawline-line.service line.toml simulated_line.py simulated_plc.py"
    assert_has_names(list_paths(REPOSITORY_ROOT / "examples"), names)


def test_cache_environment_variable(trained_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "cache"))
    Detector(trained_bundle, "cpu").close()
    assert list_paths(tmp_path / "cache")


# JSON keys and files


def test_detect_output(trained_bundle, golden_frames):
    write_image(Path("part.png"), golden_frames[0])
    report = run_json_command("detect", trained_bundle, "part.png", "--out", "pictures")
    assert_has_names(report, "source verdict reason detections")
    assert_has_names(report["detections"][0], DETECTION_KEYS)
    assert list_paths(Path("pictures")) == ["part.png.verdict.jpg"]


def test_demo_output(trained_bundle):
    run_command("demo", trained_bundle)
    assert_has_names(list_paths(Path("demo")), "parts.png part-1.png")


def test_doctor_output():
    keys = "flawline python openvino driver cuda nvrtc cupy tensorrt gpus engines backend advice"
    assert_has_names(run_json_command("doctor"), keys)


def test_models_output():
    assert_has_names(run_json_command("models")[0], "name parameters gflops")


@pytest.fixture
def small_dataset():
    run_command("data", "simulate", "data", "--count", 15)
    return Path("data")


def test_data_check_output(small_dataset):
    labels = [path for path in sorted(small_dataset.glob("labels/train/*.txt")) if path.read_text()]
    labels[0].write_text("not a label\n")
    labels[1].unlink()
    labels[2].write_text(labels[2].read_text() * 2)
    report = run_json_command("data", "check", small_dataset, expected_status=1)
    assert_has_names(report, "images left_out good parts boxes classes box_sizes sides leak trainable problems")
    assert_has_names(report, "format channels bit_depth split sheet")
    assert_has_names(report["sides"], "train val")
    assert_has_names(report["problems"][0], "severity kind path message line")
    assert_has_names((problem["severity"] for problem in report["problems"]), "error warning mended")


def test_directory_names_for_good_parts(small_dataset):
    initial_count = run_json_command("data", "check", small_dataset)["good"]
    names, generator = ["good", "ok", "normal", "free", "no_defect"], np.random.default_rng(0)
    for name in names:
        (directory := small_dataset / "images/train" / name).mkdir()
        write_image(directory / "unlabelled.png", generator.integers(0, 256, (128, 128), np.uint8))
    assert run_json_command("data", "check", small_dataset)["good"] == initial_count + len(names)


def test_split_csv_columns(small_dataset):
    run_command("data", "split", small_dataset, "--out", "split.csv")
    with Path("split.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert rows[0] == ["path", "split", "part"]
    rows[1][1] = "test"
    Path("split.csv").write_text("".join(f"{','.join(row)}\n" for row in rows))
    report = run_json_command("data", "check", small_dataset, "--split", "split.csv", "--parts", "split.csv")
    assert_has_names(report["sides"], "train val test")


def test_points_csv_columns_and_synth_output(small_dataset):
    rows = ["path,x,y,class"]
    for path in sorted(small_dataset.glob("labels/train/*.txt")):
        for line in path.read_text().splitlines():
            x, y = (round(float(value) * 128) for value in line.split()[1:3])
            rows.append(f"images/train/{path.stem}.png,{x},{y},pit")
    Path("points.csv").write_text("\n".join(rows))
    run_command("data", "synth", small_dataset, "--points", "points.csv", "--count", 1, "--out", "synthetic")
    assert_has_names(list_paths(Path("synthetic")), "sheet.png data.yaml")


def test_eval_output(trained_bundle, small_dataset):
    report = run_json_command("eval", trained_bundle, small_dataset, "--side", "all")
    score_keys = "boxes map50 map50_95 precision recall f1"
    assert_has_names(report, f"{score_keys} per_class escape_rate overkill_rate escapes_at_10_overkill")
    assert_has_names(report, "images bad_images faults thresholds backend")
    assert_has_names(report["per_class"]["pit"], score_keys)


def test_calibrate_output(trained_bundle, simulated_data):
    report = run_json_command("calibrate", trained_bundle, simulated_data, "--max-escape", "50%", "--out", "bundle")
    calibration_keys = (
        "supported data side images backend rules max_escape confidence thresholds tuned escapes overkill leak "
        "bad_parts_needed notes"
    )
    assert_has_names(report, f"bundle escape_rate overkill_rate {calibration_keys}")
    assert_has_names(report["escapes"], "failed parts rate bound")
    assert_has_names(json.loads(Path("bundle/manifest.json").read_bytes())["calibration"], calibration_keys)


def test_export_output(trained_checkpoint):
    assert_has_names(run_json_command("export", trained_checkpoint, "--out", "bundle"), "bundle precision size")
    assert_has_names(list_paths(Path("bundle")), "manifest.json model.onnx golden")
    assert_has_names(
        json.loads(Path("bundle/manifest.json").read_bytes()),
        "format_version architecture network classes input_size channels bit_depth bit_depth_guessed strides box_bins "
        "thresholds iou_threshold max_detections precision training_frames files engines calibration",
    )
    graph = onnx.load("bundle/model.onnx").graph
    assert [tensor.name for tensor in [*graph.input, *graph.output]] == ["images", "box_logits", "class_logits"]


def test_build_output():
    pytest.importorskip("tensorrt_rtx")
    report = run_json_command("build", "magnetic-tile-swift", "--fp16")
    engine_keys = "engine precision plugin_layers kernel_count verified package version gpus batch"
    assert_has_names(report, f"{engine_keys} engines bundle size")
    assert_has_names(report["engines"][0], engine_keys)
    assert Path(report["engine"]).match("magnetic-tile-swift.bundle/*.engine")


def test_bench_model_output(trained_bundle):
    report = run_json_command("bench", "model", trained_bundle, "--seconds", 0, "--pauses", 1, "--out", "report.json")
    assert_has_names(report, "models frames latency starts not_run machine")
    latency = next(iter(report["latency"].values()))
    assert_has_names(latency, "backend first_frame_ms frames_with_boxes frame stages_ms stream_fps after_pause")
    assert_has_names(latency["frame"], "p50_ms p99_ms max_ms fps calls")
    assert_has_names(latency["stages_ms"], "before network after outside")
    assert_has_names(next(iter(report["starts"].values())), "runs seconds first_result_s peak_mb")
    assert_has_names(list_paths(Path()), "report.json report.md")


# Training

RECIPE = """
model = "swift"
size = 64
epochs = 2
batch = 16
optimizer = "sgd"
learning_rate = 0.006
momentum = 0.9
weight_decay = 0.05
good_share = 0.35
crop = 0.67
calm_share = 0.15

[augment]
mosaic = 0.7
mixup = 0.0
copy_paste = 0.0
synthesis = 0.5
flip_x = 0.5
flip_y = 0.5
scale = 0.3
stretch = 0.15
exposure = 0.35

[network]
widths = [8, 8, 8, 8, 8]
depths = [0, 0, 0, 0]
box_bins = 2
dilation = 3
"""
RECIPE_CHOICES = {
    "model": "swift ahf fsnb fsnb-n yolov8n yolov8s yolov8n+gsconv yolov8n+spdconv yolov8n+dyconv yolov8n+odconv "
    "yolov8n+adconv yolov8n+ca yolov8n+gam yolov8n+ema yolov8n+bam yolov8n+ham yolov8n+iou yolov8n+diou yolov8n+eiou "
    "yolov8n+alpha-iou yolov8n+focal-eiou yolov8n+adconv+focal-eiou yolov8n+f yolov8n+fs yolov8n+fsb yolov8s+f "
    "yolov8s+fs yolov8s+fsb",
    "optimizer": "muon adamw sgd",
    "network.downsample": "conv adconv spdconv gsconv dyconv odconv",
    "network.block": "c2f faster residual branched",
    "network.attention": "none ham ca gam ema bam",
    "network.neck": "pan bifpn top-down",
    "network.head": "decoupled shared",
    "network.box_loss": "ciou iou diou eiou focal-eiou alpha-iou nwd",
    "network.activation": "silu relu",
}


def is_accepted(*arguments):
    """Whether a training command accepts `arguments`. It validates them before it fails on its missing data set."""
    return "missing-dataset" in run_command(*arguments, "missing-dataset", "--out", "run", expected_status=1).stderr


def is_recipe_accepted(text):
    Path("recipe.toml").write_text(text)
    return is_accepted("train", "--recipe", "recipe.toml")


@pytest.mark.parametrize("key", RECIPE_CHOICES)
def test_recipe_choices(key):
    for choice in RECIPE_CHOICES[key].split():
        assert is_recipe_accepted(f"{key} = '{choice}'"), choice
    assert not is_recipe_accepted(f"{key} = 'unknown'")


def test_recipe_keys():
    assert is_recipe_accepted(f"teacher = 'imagenet'\ntile_scale = 1.0\nseed = 1\n{RECIPE}")
    for key in ["unknown", "augment.unknown", "network.unknown"]:
        assert not is_recipe_accepted(f"{key} = 1")


@pytest.mark.parametrize(
    ("command", "names"),
    [("train --recipe", "ahf-magnetic-tile ahf-pcb fsnb"), ("ablate", "ahf-3 ahf-4 ahf-5 ahf-6 fsnb-3 fsnb-3-n")],
    ids=["presets", "ablation-tables"],
)
def test_preset_and_ablation_table_names(command, names):
    for name in names.split():
        assert is_accepted(*command.split(), name), name
    assert not is_accepted(*command.split(), "unknown")


def test_files_of_a_finished_run(small_dataset):
    Path("recipe.toml").write_text(RECIPE)
    run_command("train", small_dataset, "--recipe", "recipe.toml", "--out", "run")
    assert_has_names(list_paths(Path("run")), "model.safetensors curves.png run.json")


def test_files_of_a_diverged_run(small_dataset):
    """An epoch is one step, so the first is saved before the loss overflows."""
    Path("recipe.toml").write_text(RECIPE.replace("learning_rate = 0.006", "learning_rate = 1e30"))
    run_command("train", small_dataset, "--recipe", "recipe.toml", "--out", "run", expected_status=1)
    assert_has_names(list_paths(Path("run")), "last-good.safetensors resume.safetensors")


# The line

LINE_CONFIG = """
model = {model}
device = "cpu"
threads = 1
fit = "resize"
deadline_ms = 60000
hang_timeout_ms = 120000
queue_size = 16
repeat_window = 1
rules = {{ignore = [[0, 0, 128, 2]]}}
folder = {{path = "incoming", settle_ms = 1, delete = false, quota_mb = 10}}
modbus = {{host = "127.0.0.1", port = {plc_port}, unit = 1, address = 0, poll_ms = 2, timeout_ms = 60000}}
records = {{folder = "records", images = ["pass", "reject", "fault"], quota_mb = 10}}
metrics = {{host = "127.0.0.1", port = 0}}
"""
METRIC_LABELS = {
    "parts_total": "verdict",
    "faults_total": "cause",
    "detections_total": "class",
    "latency_seconds_bucket": "le",
    "ready": "",
    "open_parts": "",
    "queued_frames": "",
    "frame_brightness": "",
    "frame_contrast": "",
    "frame_sharpness": "",
    "alarm": "alarm",
    "model_info": "checksum backend",
}
PART_COUNT = 11  # the frame_* metrics appear after 10 frames


def fetch_text(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200, path
        return response.read().decode()


@pytest.fixture(scope="module")
def line_run(trained_bundle, golden_frames, tmp_path_factory):
    """The outputs of `flawline line --json` for `PART_COUNT` parts: rejects and passes alternating, then a fault."""
    directory = tmp_path_factory.mktemp("line")
    (directory / "incoming").mkdir()
    write_image(directory / "incoming/999.png", golden_frames[0])  # no trigger has this id
    frames = [golden_frames[index % 2] for index in range(PART_COUNT - 1)] + [np.zeros_like(golden_frames[0])]
    outputs = SimpleNamespace(directory=directory, plc_results=[])
    with closing(SimulatedPlc()) as plc:
        config = LINE_CONFIG.format(model=json.dumps(str(trained_bundle)), plc_port=plc.port)
        (directory / "line.toml").write_text(config, "utf-8")
        command = [sys.executable, "-m", "flawline", "line", directory / "line.toml", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                wait_until(lambda: plc.ready or process.poll() is not None)
                assert process.poll() is None, "flawline line exited at startup; see the captured stderr"
                connections = psutil.Process(process.pid).net_connections()
                (port,) = (connection.laddr.port for connection in connections if connection.status == "LISTEN")
                for part_id, frame in enumerate(frames, start=1):
                    plc.trigger()
                    # A file that precedes its trigger is unmatched.
                    wait_until(lambda: "flawline_open_parts 1" in fetch_text(port, "/metrics"))
                    write_image(directory / f"incoming/{part_id}.png", frame)
                    outputs.plc_results.append(plc.results.get(timeout=TIMEOUT_SECONDS))
                    wait_until(lambda: "flawline_open_parts 0" in fetch_text(port, "/metrics"))
                outputs.metrics, outputs.health = fetch_text(port, "/metrics"), fetch_text(port, "/health")
                process.terminate()
                outputs.stdout = process.communicate(timeout=TIMEOUT_SECONDS)[0]
            finally:
                process.kill()
    return outputs


def test_line_output(line_run):
    report = json.loads(line_run.stdout.splitlines()[0])
    assert_has_names(report, INSPECTION_KEYS)
    assert_has_names(report["detections"][0], DETECTION_KEYS)


def test_line_files_and_records_columns(line_run):
    paths = "records/records.sqlite records/images incoming/taken/inspected/1.png incoming/unmatched/999.png"
    assert_has_names(list_paths(line_run.directory), paths)
    with closing(sqlite3.connect(line_run.directory / "records/records.sqlite")) as connection:
        columns = [column[0] for column in connection.execute("SELECT * FROM parts").description]
    assert_has_names(columns, f"{INSPECTION_KEYS} image")


def test_modbus_results(line_run):
    """examples/simulated_plc.py reads the documented register offsets and verdict codes."""
    assert line_run.plc_results[-3:] == [(9, "reject", 0), (10, "pass", 0), (11, "fault", 7)]


def test_metrics_and_health(line_run):
    samples = [sample for family in text_string_to_metric_families(line_run.metrics) for sample in family.samples]
    labels = {sample.name: sample.labels for sample in samples}
    for name, expected_labels in METRIC_LABELS.items():
        assert_has_names(labels[f"flawline_{name}"], expected_labels)
    assert_has_names((sample.labels.get("alarm", "") for sample in samples), ALARMS)
    assert_has_names((sample.labels.get("cause", "") for sample in samples), CAUSES)
    assert_has_names(json.loads(line_run.health), "ready alarms model_checksum backend")


@pytest.mark.parametrize(
    "settings",
    [
        "first_id = 1\nlast_id = 999\nfolder = {path = 'incoming', delete = true}",
        "video = {path = 'parts.avi', in_view_ms = 250}",
        "video = {url = 'rtsp://127.0.0.1/camera'}",
        "video = {device = 0}",
        "basler = {transport = 'gige', serial = '1', trigger = 'Line1', features = {PixelFormat = 'Mono12p'}}",
        "basler = {transport = 'usb', in_view_ms = 250}",
        "basler = {transport = 'emulator'}",
    ],
    ids=["folder", "video-path", "video-url", "video-device", "basler-gige", "basler-usb", "basler-emulator"],
)
def test_source_config_keys_and_replay_output(settings, line_run, trained_bundle):
    """`--replay` validates the whole config, and opens no source."""
    shutil.copytree(line_run.directory / "records", "records")
    Path("rules.toml").write_text("ignore = [[0, 0, 128, 128]]")  # changes every reject to a pass
    config = f"model = 'magnetic-tile'\ndevice = 'cpu'\nrules = 'rules.toml'\nrecords.folder = 'records'\n{settings}"
    Path("line.toml").write_text(config)
    output = run_command("line", "line.toml", "--replay", trained_bundle, "--json")
    assert_has_names(json.loads(output.stdout.splitlines()[0]), "part time image before after reason")

    Path("line.toml").write_text(config.removesuffix("}") + ", unknown_key = 1}")
    assert "unknown_key" in run_command("line", "line.toml", "--replay", trained_bundle, expected_status=1).stderr


def test_golden_config_key():
    """Only an ONNX file accepts golden images, so this checks that validation passes and the model is reached."""
    Path("line.toml").write_text("model = 'a.onnx'\ngolden = 'frames'\nfolder.path = 'in'\nrecords.folder = 'records'")
    assert "missing.onnx" in run_command("line", "line.toml", "--replay", "missing.onnx", expected_status=1).stderr
