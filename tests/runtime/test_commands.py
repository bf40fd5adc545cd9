"""`flawline detect` and `flawline demo`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from flawline import Detector, read_image
from flawline.bundles.bundle import DEFAULT_MODEL, list_bundled_model_names
from flawline.images import write_image
from flawline.loading import open_model
from support.stub_model import make_plate_frame


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "검사" / "缺陷 ø 1"
    (directory / "night").mkdir(parents=True)
    write_image(directory / "a.png", make_plate_frame((12, 44)))
    write_image(directory / "b.JPG", make_plate_frame())
    write_image(directory / "night" / "a.png", np.zeros((64, 64), np.uint8))
    return directory


def parse_verdicts(stdout):
    return [json.loads(line)["verdict"] for line in stdout.splitlines()]


def test_json_has_one_line_for_each_image(cli, bundle, image_directory):
    exit_code, stdout, _ = cli.run("detect", bundle.path, image_directory, image_directory / "b.JPG", "--json")
    first_record = json.loads(stdout.splitlines()[0])
    assert (exit_code, parse_verdicts(stdout)) == (0, ["reject", "pass", "fault", "pass"])
    assert first_record["source"] == str(image_directory / "a.png")
    assert first_record["detections"] == [
        {"box": [8, 40, 16, 48], "score": pytest.approx(0.88, abs=0.01), "class": "speck"}
    ]


def test_text_output_has_reasons_and_a_summary(cli, bundle, image_directory):
    _, stdout, stderr = cli.run("detect", bundle.path, image_directory)
    assert stdout.splitlines()[0] == f"reject  {image_directory / 'a.png'}  1 speck"
    assert "1 pass, 1 reject, 1 fault, on cpu" in stderr


def test_invalid_files_are_faults_and_other_files_are_inspected(cli, bundle, image_directory):
    (image_directory / "a1.png").write_bytes((image_directory / "a.png").read_bytes()[:-50])
    write_image(image_directory / "a2.png", make_plate_frame(bits=16))
    write_image(image_directory / "a3.png", make_plate_frame(size=(640, 480)))
    exit_code, stdout, stderr = cli.run("detect", bundle.path, image_directory, "--json")
    assert (exit_code, parse_verdicts(stdout)) == (1, ["reject", "fault", "fault", "fault", "pass", "fault"])
    for line, name, cause in zip(
        stderr.splitlines(), ("a1", "a2", "a3"), ("truncated", "uint16", "--fit"), strict=True
    ):
        assert line.startswith(f"error: {image_directory / name}.png: ")
        assert cause in line


def test_fit_and_rules_are_applied(cli, bundle, tmp_path):
    write_image(tmp_path / "large.png", make_plate_frame((604, 476), size=(640, 480)))
    (tmp_path / "rules.toml").write_text("ignore = [[560, 440, 640, 480]]")
    command = "detect", bundle.path, tmp_path, "--json", "--fit", "tile"
    assert parse_verdicts(cli.get_stdout(*command)) == ["reject"]
    assert parse_verdicts(cli.get_stdout(*command, "--rules", tmp_path / "rules.toml")) == ["pass"]


def test_annotated_images_have_unique_paths_and_boxes_and_are_skipped_on_rerun(cli, bundle, image_directory):
    output_directory = image_directory / "out"
    for _ in range(2):
        stdout = cli.get_stdout("detect", bundle.path, image_directory, "--json", "--out", output_directory)
        assert len(parse_verdicts(stdout)) == 3
    names = sorted(path.relative_to(output_directory).as_posix() for path in (output_directory).rglob("*.jpg"))
    assert names == ["a.png.verdict.jpg", "b.JPG.verdict.jpg", "night/a.png.verdict.jpg"]
    defective_chroma, good_chroma = (
        np.ptp(read_image(output_directory / name), axis=2)[36:52, 4:20].max() for name in names[:2]
    )
    assert defective_chroma > 60 > good_chroma


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing", "."], "nothing: no such file or directory; specify a bundle"),
        (["BUNDLE", "missing.png"], "missing.png: no such file"),
        (["BUNDLE", "empty"], "empty: contains no JPEG"),
        (["BUNDLE", ".", "--out", "."], "contains the input images"),
        (["BUNDLE", ".", "--out", "a.png"], "a.png: File exists"),
        (["BUNDLE", ".", "--rules", "none.toml"], "none.toml: No such file"),
        (["BUNDLE", ".", "--device", "tpu"], "cuda:N"),
    ],
)
def test_invalid_argument_prints_one_error_line(cli, bundle, image_directory, monkeypatch, arguments, message):
    monkeypatch.chdir(image_directory)
    (image_directory / "empty").mkdir()
    arguments = [bundle.path if argument == "BUNDLE" else argument for argument in arguments]
    assert message in cli.get_error("detect", *arguments)


@pytest.mark.parametrize("name", list_bundled_model_names())
def test_bundled_model_classifies_its_golden_frames(name):
    frames = open_model(name).golden().frames
    with Detector(name, "cpu") as detector:
        assert [result.verdict for result in detector.batch(frames)] == ["reject", "pass"] * (len(frames) // 2)


def test_demo_saves_images_and_prints_timings(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("flawline.commands.demo.find_tensorrt_package", lambda: None)
    monkeypatch.setattr("flawline.commands.demo._TIMED_ROUNDS", 1)
    monkeypatch.chdir(tmp_path)
    exit_code, stdout, _ = cli.run("demo")
    assert exit_code == 0
    assert all(text in stdout for text in (DEFAULT_MODEL, "reject", "pass", "Median latency", "no engine is built"))
    assert read_image(tmp_path / "demo" / "parts.png").ndim == 3


# Exits the process before anything could be sent. ONNX Runtime is imported directly, as onnxsim does it.
_AUDITED_SCRIPT = """
import os, sys
def audit_event(event, arguments):
    imports_onnxruntime = event == "import" and arguments[0] == "onnxruntime"
    sends_telemetry = imports_onnxruntime and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"
    if sends_telemetry or event.startswith(("socket.", "subprocess.", "os.fork")):
        print(event, arguments[:1], file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(audit_event)
import flawline, onnxruntime
from pathlib import Path
from flawline import Detector
from support.stub_model import make_plate_frame, write_stub_bundle
with Detector(write_stub_bundle(Path(sys.argv[1])), "cpu") as detector:
    print(detector(make_plate_frame()).verdict, [name for name in sys.argv[2:] if sys.modules.get(name)])
"""


def run_python(*arguments, **environment):
    """Run Python with a minimal environment, because dependencies disable telemetry when CI variables are set."""
    inherited_environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    environment |= inherited_environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_the_cpu_path_uses_no_network_no_torch_and_leaves_no_tracking_id(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    forbidden_modules = "torch", "cupy", "openvino_telemetry"
    stdout = run_python(
        _AUDITED_SCRIPT, tmp_path / "bundle", *forbidden_modules, HOME=home, FLAWLINE_CACHE=tmp_path / "cache"
    )
    assert stdout == "pass []"
    assert list(home.iterdir()) == []


def test_detector_and_parity_modules_import_without_cpu_libraries():
    blocked_modules = ["openvino", "onnx", "onnxruntime", "platformdirs", "tomli", "simplejpeg", "typer", "rich"]
    script = f"import sys; sys.modules |= dict.fromkeys({blocked_modules}); import flawline.detector"
    assert (
        run_python(f"{script}, flawline.inference.parity as parity; print(parity.check_parity.__name__)")
        == "check_parity"
    )
