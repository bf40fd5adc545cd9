"""Import of real Ultralytics ONNX exports, with Ultralytics as the oracle."""

import importlib.util
import pickle
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch

from flawline import Detector
from flawline.bundles.ultralytics_import import import_ultralytics_model
from flawline.errors import ConfigError, ModelError
from flawline.images import write_image
from flawline.inference import parity
from flawline.loading import open_model

NAMES = ["scratch", "기포", "it's <b>"]
EXPORTS = {
    "v8": ("yolov8n", {}),
    "11": ("yolo11n", {}),
    "26": ("yolo26n", {}),
    "26-end-to-end": ("yolo26n", {"nms": False}),
    "v8-nms": ("yolov8n", {"nms": True, "iou": 0.6, "opset": 12}),
    "11-dynamic": ("yolo11n", {"dynamic": True, "simplify": False}),
}


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("Ultralytics is not installed")
    with pytest.MonkeyPatch.context() as patch:
        settings = {"OFFLINE": "1", "AUTOINSTALL": "false", "VERBOSE": "false"}
        for name, value in (settings | {"CONFIG_DIR": str(tmp_path_factory.mktemp("yolo"))}).items():
            patch.setenv(f"YOLO_{name}", value)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # Ultralytics sets it, so restore it on teardown
        yield importlib.import_module("ultralytics")


@pytest.fixture(scope="module")
def frames(part_frames):
    """Color frames whose aspect ratios require horizontal, vertical or no padding."""
    tint = np.array([0.8, 1, 1.1])
    sizes = (256, 192), (100, 128), (301, 97), (128, 96)
    return [
        (cv2.resize(frame, size)[..., None] * tint).clip(0, 255).astype(np.uint8)
        for frame, size in zip(part_frames, sizes, strict=True)
    ]


@pytest.fixture(scope="module")
def golden_directory(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    for index in range(16):
        write_image(directory / f"{index:02}.png", np.roll(frames[index % 4], index, 1))
    return directory


@pytest.fixture(scope="module")
def get_onnx_path(ultralytics, calibrate_batch_norms, get_or_build_fixture):
    """Returns the ONNX export of an untrained network in which a few anchors reach the threshold."""

    def export_network(name, path):
        architecture, options = EXPORTS[name]
        torch.manual_seed(0)
        yolo = ultralytics.YOLO(f"{architecture}.yaml")
        network = ultralytics.nn.tasks.DetectionModel(f"{architecture}.yaml", nc=len(NAMES), verbose=False)
        network.names, network.args, network.task = dict(enumerate(NAMES)), yolo.model.args, "detect"
        network.pt_path = str(path.with_suffix(".pt"))
        for key, branches in network.model[-1].named_children():
            for layer in [branch[-1] for branch in branches] if key.endswith("cv3") else []:
                layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
                layer.weight.data *= 2
                layer.bias.data.fill_(-3)
        calibrate_batch_norms(network, 3, (96, 128))
        yolo.model = network.eval()
        assert yolo.export(format="onnx", imgsz=(96, 128), device="cpu", **options) == str(path)

    return lambda name: get_or_build_fixture(f"ultralytics-{name}.onnx", lambda path: export_network(name, path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTS)
def test_detections_match_ultralytics(name, get_onnx_path, ultralytics, frames, golden_directory, monkeypatch):
    monkeypatch.setitem(parity.TOLERANCES, "bf16", parity.Parity(logit=0, score=0, box=0))  # so that both use FP32
    oracle, detection_count = ultralytics.YOLO(get_onnx_path(name), task="detect"), 0
    with Detector(get_onnx_path(name), "cpu", golden=golden_directory) as detector:
        assert detector.classes == NAMES
        for frame in frames:
            actual = detector(frame)
            expected = oracle.predict(frame, imgsz=(96, 128), rect=False, device="cpu")[0].boxes.data.numpy()
            expected = (
                expected[np.sort(np.unique(expected[:, :4], axis=0, return_index=True)[1])]
                if name == "26-end-to-end"
                else expected
            )
            assert actual.class_ids.tolist() == expected[:, 5].tolist()
            np.testing.assert_allclose(actual.scores, expected[:, 4], atol=2e-3)
            np.testing.assert_allclose(actual.boxes, expected[:, :4], atol=1)
            detection_count += len(expected)
    assert detection_count >= 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options", "precision"),
    [
        ("v8", ["--size", "160", "--batch", "2"], "fp16"),
        ("11-dynamic", [], "fp16"),
        ("26-end-to-end", [], "fp16"),
        ("v8", ["--int8"], "int8"),
        ("11", ["--int8"], "int8"),
        ("v8-nms", ["--int8"], "int8"),  # opset 12
    ],
)
def test_an_engine_is_built(name, options, precision, rtx, get_onnx_path, golden_directory, cli, tmp_path):
    path = shutil.copy(get_onnx_path(name), tmp_path / "best.onnx")
    calibration = ["--calibration", golden_directory] * (precision == "int8")
    summary = cli.get_json("build", path, "--fp16", "--golden", golden_directory, *options, *calibration)
    assert (summary["precision"], summary["plugin_layers"], summary["bundle"]) == (
        precision,
        0,
        str(tmp_path / "best.bundle"),
    )


def test_resizing_a_fixed_size_model_fails(get_onnx_path, golden_directory, cli, tmp_path):
    error_message = cli.get_error(
        "export", get_onnx_path("11"), "--golden", golden_directory, "--size", "640", "--out", tmp_path / "out"
    )
    assert "height is fixed at 96" in error_message


def test_golden_images_are_required(get_onnx_path):
    with pytest.raises(ConfigError, match="--golden DIR"):
        Detector(get_onnx_path("v8"))


def set_metadata(model, key, value):
    next(entry for entry in model.metadata_props if entry.key == key).value = value


def save_with_version(source, version, path):
    model = onnx.load(source)
    metadata = {entry.key: entry.value for entry in model.metadata_props} | {"version": version}
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value is not None})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("v8", "8.3.250", 0.7),
        ("v8", "8.4.99", 0.7),
        ("v8", "8.4.207", 0.7),
        ("v8", "8.4.208", 0.5),
        ("v8", "8.4.208.dev0+fork", 0.5),
        ("v8", "8.10.0", 0.5),
        ("v8", "v9.0", 0.5),
        ("v8", "unknown", 0.7),
        ("v8", None, 0.7),
        ("v8-nms", "8.4.208", 0.6),
        ("26-end-to-end", "8.4.208", 1),
    ],
)
def test_the_iou_threshold_follows_the_exporter_version(name, version, expected, get_onnx_path, tmp_path):
    _, manifest = import_ultralytics_model(save_with_version(get_onnx_path(name), version, tmp_path / "best.onnx"))
    assert manifest.iou_threshold == expected


def test_a_cached_conversion_is_not_reused_for_another_exporter_version(get_onnx_path, golden_directory, tmp_path):
    for version, expected in ("8.4.207", 0.7), ("8.4.208", 0.5):
        path = save_with_version(get_onnx_path("v8"), version, tmp_path / "best.onnx")
        assert open_model(path, golden_directory).manifest.iou_threshold == expected


def shift_boxes(model):
    last_subtraction = next(node for node in reversed(model.graph.node) if node.op_type == "Sub")
    last_subtraction.op_type = "Add"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda model: set_metadata(model, "task", "segment"), "task is 'segment'"),
        (lambda model: set_metadata(model, "names", "{0: 'a'}"), "not a YOLO detection head for 1 classes"),
        (lambda model: set_metadata(model, "names", "open('x')"), "lacks the class names"),
        (lambda model: model.ClearField("metadata_props"), "lacks the class names"),
        (lambda model: model.ClearField("graph"), "empty, or not an ONNX file"),
        (shift_boxes, "does not match YOLO's decoding"),
    ],
)
def test_unsupported_model_raises(get_onnx_path, golden_directory, tmp_path, corrupt, message):
    corrupt(model := onnx.load(get_onnx_path("v8")))
    onnx.save(model, tmp_path / "best.onnx")
    with pytest.raises(ModelError, match=f"best.onnx: .*{message}"):
        Detector(tmp_path / "best.onnx", golden=golden_directory)


def test_truncated_file_raises(get_onnx_path, golden_directory, tmp_path):
    (tmp_path / "best.onnx").write_bytes(get_onnx_path("v8").read_bytes()[:100_000])
    with pytest.raises(ModelError, match="truncated"):
        Detector(tmp_path / "best.onnx", golden=golden_directory)


@pytest.mark.parametrize("name", ["best.pt", "BEST.PT", "best.onnx", "best.safetensors"])
def test_pickle_is_never_loaded(name, golden_directory, cli, tmp_path):
    class CreatesMarkerOnLoad:
        def __reduce__(self):
            return (tmp_path / "marker").mkdir, ()

    (tmp_path / name).write_bytes(pickle.dumps(CreatesMarkerOnLoad()))
    options = ["--golden", golden_directory] * name.endswith("onnx")
    error_message = cli.get_error("export", tmp_path / name, *options, "--out", tmp_path / "out")
    assert not (tmp_path / "marker").exists()
    assert ("yolo export model=" in error_message) == name.lower().endswith(".pt")
