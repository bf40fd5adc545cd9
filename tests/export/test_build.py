"""Real TensorRT-RTX builds, checked from the builder's log."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

from flawline.backends.cuda.devices import GpuInfo
from flawline.bundles import onnx_graph
from flawline.bundles.bundle import Bundle
from flawline.errors import BackendError, ConfigError
from flawline_export.tensorrt import builder, engines
from flawline_export.tensorrt.build_log import parse_layers
from flawline_export.tensorrt.builder import build_plan
from flawline_train.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("rtx")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    for module in (engines, builder):
        monkeypatch.setattr(module, "get_gpu_unavailable_reason", lambda: "no NVIDIA driver was found; install one")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def ahf_model(ahf_bundle):
    return onnx.load(ahf_bundle / "model.onnx")


def find_copies_around_plugins(layers):
    """Return the names of layers adjacent to a plugin, except convolutions and plugins. Weights have no inputs."""
    plugins = [layer for layer in layers if layer.layer_type == "custom_layer"]
    plugin_inputs, plugin_outputs = (
        {name for layer in plugins for name in getattr(layer, direction)} for direction in ("inputs", "outputs")
    )
    adjacent_layers = [
        layer for layer in layers if plugin_inputs & set(layer.outputs) or plugin_outputs & set(layer.inputs)
    ]
    return [
        layer.name
        for layer in adjacent_layers
        if layer.layer_type not in ("custom_layer", "correlation", "runtime_fusion")
    ]


@pytest.mark.parametrize("size", [640, 1280])
def test_ahf_has_its_plugins_in_fp16_with_no_copies(rtx, ahf_model, size):
    with rtx.capture_log() as log:
        plan = build_plan(ahf_model, (size, size))
    layers = parse_layers(log)
    plugins = [layer.name for layer in layers if layer.layer_type == "custom_layer"]
    assert [sum(op_type in name for name in plugins) for op_type in ("ADConv", "HAM")] == [5, 3]
    types = {dtype for layer in layers for name, dtype in (layer.inputs | layer.outputs).items() if "wksp" not in name}
    assert types == {"Half"}
    assert find_copies_around_plugins(layers) == []
    assert plan.content.startswith(b"vtrt") and plan.plugin_layers == 8


def test_kernel_count_includes_each_plugin_launch_and_no_stream_event(ahf_model):
    plan = build_plan(ahf_model, (640, 640))
    layers_with_work = [layer for layer in plan.layers if layer.outputs]
    assert len(layers_with_work) < len(plan.layers)
    assert plan.kernel_count == len(layers_with_work) + 2 + 3  # the two widest ADConvs and each HAM launch twice


@pytest.mark.parametrize("error", [BackendError("no tactic"), ImportError("no tactic"), RuntimeError("no tactic")])
def test_the_native_engine_is_kept_if_the_plugins_fail(ahf_bundle, cli, tmp_path, monkeypatch, caplog, error):
    monkeypatch.setattr("flawline.backends.tensorrt.plugins.register_plugins", mock.Mock(side_effect=error))
    summary = cli.get_json("build", ahf_bundle, "--out", tmp_path / "auto")
    assert [engine["plugin_layers"] for engine in summary["engines"]] == [0]
    assert re.search("the engine with plugins was skipped: .*no tactic", caplog.text)
    assert "no tactic" in cli.get_error("build", ahf_bundle, "--plugins", "all", "--out", tmp_path / "all")
    assert not (tmp_path / "all").exists()


def test_the_native_engine_is_stored_before_the_plugins_can_crash_the_process(ahf_bundle, tmp_path):
    script = (
        "import os; from flawline.backends.tensorrt import plugins; from flawline.cli import main; "
        "plugins.register_plugins = lambda: os._exit(134); main()"
    )
    result = subprocess.run([sys.executable, "-c", script, "build", ahf_bundle, "--out", tmp_path / "out"])
    assert result.returncode == 134
    assert [engine.plugin_layers for engine in Bundle.open_directory(tmp_path / "out").engines] == [0]


def test_an_unlisted_gpu_is_targeted_as_the_current_one(rtx, monkeypatch):
    monkeypatch.setattr(builder, "get_gpu_unavailable_reason", lambda: None)
    monkeypatch.setattr(builder, "get_gpu_info", lambda: GpuInfo("H100", (9, 0), False, 80 << 30))
    assert builder.resolve_target_gpus([]) == builder.resolve_target_gpus(["9.0"]) == ["sm_90"]
    assert builder.resolve_target_gpus(["sm_86"]) == ["sm_86"]
    with pytest.raises(ConfigError, match="--gpu sm_90"):
        builder.resolve_target_gpus(["sm_86", "sm_90"])
    config = rtx.api.Builder(rtx.logger).create_builder_config()
    builder._set_target_gpus(rtx, config, ["sm_90"])
    assert config.get_compute_capability(0) == rtx.api.ComputeCapability.CURRENT


def test_an_unchanged_bundle_builds_without_openvino(build_engine_runner, tmp_path):
    result = build_engine_runner(["openvino", "torch"], "--fp16", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    with_plugins, native = json.loads(result.stdout)["engines"]
    assert 0 < with_plugins["kernel_count"] < native["kernel_count"]


def test_copy_around_a_plugin_is_detected(ahf_model, monkeypatch):
    monkeypatch.setattr("flawline_export.tensorrt.lowering._find_chained_tensors", lambda model: set())
    assert find_copies_around_plugins(build_plan(ahf_model, (640, 640)).layers)


def test_native_sums_are_in_fp32(ahf_model):
    lowered_graph = onnx.shape_inference.infer_shapes(builder.lower_graph(ahf_model, 1, (640, 640), "fp16", None)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in lowered_graph.value_info}
    input_types = [
        types[node.input[0]] for node in lowered_graph.node if node.op_type in ("ReduceMean", "GlobalAveragePool")
    ]
    assert input_types == [onnx.TensorProto.FLOAT] * 6


def test_fp16_build_with_fp32_convolutions_raises(ahf_model, monkeypatch):
    convert_float_type = onnx_graph.convert_float_tensors
    monkeypatch.setattr(onnx_graph, "convert_float_tensors", lambda model, dtype: convert_float_type(model, np.float32))
    monkeypatch.setattr("flawline_export.tensorrt.lowering._cast_sums_to_fp32", lambda model: None)
    with pytest.raises(BackendError, match="built in Float, not fp16"):
        build_plan(ahf_model, (64, 64), use_plugins=False)


def test_missing_plugin_raises_instead_of_falling_back(ahf_model, monkeypatch):
    monkeypatch.setattr("flawline_export.tensorrt.lowering.VERSION", "0")
    with pytest.raises(BackendError, match=r"cannot parse the graph.*(ADConv|lugin)"):
        build_plan(ahf_model, (64, 64))


def test_copied_bundle_rebuilds_without_torch(ahf_bundle, build_engine_runner, cli, tmp_path):
    cli.get_stdout("build", ahf_bundle, "--plugins", "none", "--gpu", "sm_89", "--out", tmp_path / "workstation")
    line_bundle = shutil.copytree(tmp_path / "workstation", tmp_path / "라인 ø 1")
    options = ["--fp16", "--size", "96x64", "--batch", "2", "--gpu", "8.6", "--json"]
    result = build_engine_runner(["torch", "onnxsim", "nncf"], line_bundle, *options)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    expected = {
        "precision": "fp16",
        "plugin_layers": 8,
        "verified": False,
        "batch": 2,
        "gpus": ["sm_86"],
        "size": [96, 64],
    }
    assert {key: summary[key] for key in expected} == expected
    assert [engine["plugin_layers"] for engine in summary["engines"]] == [8, 0]
    assert {Path(engine["engine"]) for engine in summary["engines"]} == set(line_bundle.glob("*.engine"))


@pytest.mark.parametrize(
    ("options", "precision", "plugin_count"),
    [(["--plugins", "all"], "fp16", 8), (["--plugins", "none"], "fp16", 0), (["--fp32"], "fp32", 0)],
)
def test_single_engine_is_built_in_place(ahf_bundle, cli, tmp_path, options, precision, plugin_count):
    bundle = shutil.copytree(ahf_bundle, tmp_path / "bundle")
    assert "cannot run it: no NVIDIA driver" in cli.get_stdout("build", bundle, *options)
    (engine,) = Bundle.open_directory(bundle).engines
    assert (engine.precision, engine.plugin_layers, engine.parity) == (precision, plugin_count, None)


def test_default_model_is_built_in_the_working_directory(ahf_bundle, cli, tmp_path, monkeypatch):
    bundled = shutil.copytree(ahf_bundle, tmp_path / "models" / "magnetic-tile")
    for module in ("flawline.bundles.bundle", "flawline.loading"):
        monkeypatch.setattr(f"{module}.BUNDLED_MODELS_DIRECTORY", bundled.parent)
    monkeypatch.chdir(tmp_path)
    summary = cli.get_json("build", "--fp16", "--plugins", "all")
    assert Path(summary["engine"]).parent == tmp_path / "magnetic-tile.bundle"
    assert "is read-only" in cli.get_error("build", "--out", bundled)
    assert not Bundle.open_directory(bundled).engines


def test_fp16_overflow_fails_the_build(trained_checkpoint, cli, tmp_path):
    checkpoint = load_checkpoint(trained_checkpoint)
    network = checkpoint.network.requires_grad_(False)
    first, second, third = network.backbone.stem, network.backbone.stage2[0], network.backbone.stage3[0]
    for unit, gain in ((first, 300), (second, 30_000)):  # the same function, with large intermediate activations
        unit.norm.bias *= gain
        unit.norm.weight *= gain
    second.conv.weight /= 300
    third.conv.weight /= 30_000
    checkpoint.save_safetensors(tmp_path / "model.safetensors")
    assert "above the FP16 maximum of 65504" in cli.get_error("build", tmp_path, "--fp16")
    assert not (tmp_path / "model.bundle").exists()
    assert cli.get_json("build", tmp_path, "--fp32")["precision"] == "fp32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch", "0"], "--batch must be between 1 and 64, got 0"),
        (["--gpu", "sm_90"], "sm_86, sm_89"),
        (["--fp32", "--plugins", "all"], "the plugins are FP16"),
        (["--plugins", "none", "--plugin-library", "x.so"], "pass only one of them"),
        (["--plugin-library", "missing.so"], "missing.so: no such file"),
        (["--plugin-library", __file__], "can't load it"),
        (["--int8"], "is not calibrated for INT8"),
    ],
)
def test_invalid_options_are_reported(trained_bundle, cli, tmp_path, options, message):
    assert message in cli.get_error("build", trained_bundle, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_missing_tensorrt_error_includes_the_install_command(trained_bundle, build_engine_runner, tmp_path):
    result = build_engine_runner(["tensorrt", "tensorrt_rtx"], trained_bundle, "--out", tmp_path / "out")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and '".[rtx]"' in result.stderr
