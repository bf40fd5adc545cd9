import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from flawline import Detector
from flawline.backends.cpu.model_builder import build_models, openvino
from flawline.bundles import onnx_graph
from flawline.bundles.bundle import Bundle
from flawline.bundles.reference import ReferenceModel
from flawline.errors import ParityError
from flawline.imaging.frames import convert_frame_to_tensor
from flawline.loading import open_model
from flawline_export import checkpoint
from flawline_export.bundling import export_model
from flawline_export.tensorrt.lowering import get_plugin_nodes
from flawline_train.checkpoint import load_checkpoint


@pytest.fixture
def user_bundle(trained_bundle, tmp_path):
    return Bundle.open_directory(shutil.copytree(trained_bundle, tmp_path / "검사" / "缺陷 ø 1"))


def test_model_contains_plugin_nodes_their_bodies_and_each_weight_once(ahf_bundle, ahf_checkpoint):
    model = onnx.load(ahf_bundle / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    nodes = get_plugin_nodes(model)
    assert sorted(node.op_type for node in nodes) == ["ADConv"] * 5 + ["HAM"] * 3
    assert {onnx.helper.get_node_attr_value(node, "plugin_namespace") for node in nodes} == {b"flawline"}
    assert {function.name for function in model.functions} == {"ADConv", "HAM"}
    parameter_count = sum(
        weight.numel() for weight in load_checkpoint(ahf_checkpoint).network.build_fused_copy().parameters()
    )
    assert 2 * parameter_count < model.ByteSize() < 2.05 * parameter_count


def test_initializers_are_named_after_parameters_and_sizes_are_symbolic(ahf_bundle, ahf_checkpoint):
    model = onnx.load(ahf_bundle / "model.onnx")
    parameter_names = set(dict(load_checkpoint(ahf_checkpoint).network.build_fused_copy().named_parameters()))
    assert parameter_names - set(onnx_graph.get_initializer_arrays(model)) == {"head.bin_steps"}
    shapes = [
        [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    ]
    assert shapes == [["batch", 1, "height", "width"], ["batch", "anchors", 64], ["batch", "anchors", 3]]


def test_model_contains_no_source_paths(ahf_bundle):
    assert b"network.py" not in (ahf_bundle / "model.onnx").read_bytes()


def test_exported_box_branches_run_on_patches(ahf_bundle):
    bundle = Bundle.open_directory(ahf_bundle)
    manifest = bundle.manifest.model_copy(update={"input_size": (448, 320)})
    _, *branches = build_models(openvino.Core(), bundle.read_verified_file(), manifest)
    assert [branch.input().get_shape()[1] for branch in branches] == [40, 20, 10, 16, 16]


def test_resized_model_matches_pytorch(ahf_bundle, ahf_checkpoint, cli, part_frames, tmp_path):
    summary = cli.get_json("export", ahf_bundle, "--size", "160x96", "--out", tmp_path / "out")
    assert summary == {"bundle": str(tmp_path / "out"), "precision": "fp16", "size": [160, 96]}
    bundle = Bundle.open_directory(tmp_path / "out")
    with torch.no_grad():
        torch_outputs = load_checkpoint(ahf_checkpoint).network(
            torch.from_numpy(convert_frame_to_tensor(part_frames[2], bundle.manifest))
        )
    for actual, expected in zip(
        ReferenceModel(bundle.read_verified_file(), bundle.manifest).compute_logits(part_frames[2]),
        torch_outputs,
        strict=True,
    ):
        assert np.abs(actual - expected[0].numpy()).mean() < 0.05 * expected.std(1).mean()


def test_graph_that_differs_from_pytorch_raises(trained_checkpoint, tmp_path, monkeypatch):
    def export_with_wrong_operator(network, channels):
        model = trace(network, channels)
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
        return model

    trace = checkpoint.export_onnx_graph
    monkeypatch.setattr(checkpoint, "export_onnx_graph", export_with_wrong_operator)
    with pytest.raises(ParityError, match="differ from PyTorch's"):
        export_model(trained_checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "message"), [(1e9, "overflows float16; use --fp32"), (np.nan, "NaN")])
def test_overflowing_or_nan_weights_fail_the_export(trained_checkpoint, cli, tmp_path, value, message):
    invalid_checkpoint = load_checkpoint(trained_checkpoint)
    invalid_checkpoint.network.head.levels[0].box_out.weight.data[0] = value
    invalid_checkpoint.save_safetensors(tmp_path / "model.safetensors")
    assert message in cli.get_error("export", tmp_path, "--out", tmp_path / "out")


def test_export_preserves_calibrated_thresholds_and_user_files(user_bundle, trained_checkpoint, caplog):
    user_bundle.save_thresholds([0.3, 0.4, 0.5], {"max_escape": 0.01})
    (user_bundle.path / "rules.toml").write_text("# user rules")
    bundle = export_model(trained_checkpoint, user_bundle.path, precision="fp32")
    assert (bundle.manifest.thresholds, bundle.contents.calibration) == ([0.3, 0.4, 0.5], {"max_escape": 0.01})
    assert (bundle.path / "rules.toml").read_text() == "# user rules"
    assert "calibrate" not in caplog.text


@pytest.mark.parametrize("relative_path", [".", "../other"])
def test_new_size_invalidates_the_calibration(user_bundle, caplog, relative_path):
    user_bundle.save_thresholds([0.3, 0.4, 0.5], {"max_escape": 0.01, "supported": True})
    bundle = export_model(user_bundle.path, (user_bundle.path / relative_path).resolve(), size=(160, 160))
    record = bundle.contents.calibration
    assert (bundle.manifest.thresholds, record["max_escape"], record["supported"]) == ([0.3, 0.4, 0.5], 0.01, False)
    assert "were calibrated at 128x128" in caplog.text and "128x128" in record["notes"][0]


def test_another_model_does_not_replace_a_calibrated_one(user_bundle, ahf_bundle, cli):
    calibrated = user_bundle.save_thresholds([0.3, 0.4, 0.5], {"max_escape": 0.01})
    assert "contains calibrated thresholds" in cli.get_error("export", ahf_bundle, "--out", user_bundle.path)
    assert Bundle.open_directory(user_bundle.path) == calibrated


def test_non_bundle_directory_is_not_modified(trained_bundle, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("user notes")
    assert "is not a bundle" in cli.get_error("export", trained_bundle, "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("end_offset", [0, 100, -1000])
def test_truncated_checkpoint_error_names_the_file(trained_checkpoint, cli, tmp_path, end_offset):
    (path := tmp_path / "truncated.safetensors").write_bytes(trained_checkpoint.read_bytes()[:end_offset])
    assert f"{path}: corrupt" in cli.get_error("export", path, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "100"], "multiples of 32"),
        (["--fp32", "--fp16"], "pass only one of them"),
        (["--golden", "."], "its own"),
    ],
)
def test_invalid_options_are_reported(trained_bundle, cli, tmp_path, options, message):
    assert message in cli.get_error("export", trained_bundle, "--out", tmp_path / "out", *options)


def test_detector_accepts_a_checkpoint(trained_checkpoint, part_frames):
    with Detector(trained_checkpoint, "cpu") as detector:
        assert [detector(frame).verdict for frame in part_frames] == ["reject", "pass"] * 2


def test_pairing_input_pixels_preserves_the_outputs(trained_bundle):
    from flawline.common.imports import import_onnxruntime

    original_model = onnx_graph.fix_input_shape(
        onnx_graph.convert_to_reference(onnx.load(trained_bundle / "model.onnx")), 1, (96, 64)
    )
    pixels = np.random.default_rng(0).random((1, 64, 96), np.float32)
    expected, actual = (
        import_onnxruntime().InferenceSession(model.SerializeToString()).run(None, {onnx_graph.INPUT_NAME: images})
        for model, images in [
            (original_model, pixels[:, None]),
            (onnx_graph.pair_input_pixels(original_model), pixels.reshape(1, 64, 48, 2).transpose(0, 3, 1, 2).copy()),
        ]
    )
    np.testing.assert_allclose(np.concatenate(actual, 2), np.concatenate(expected, 2), atol=1e-3)


def test_pairing_input_pixels_preserves_shape_nodes_on_the_input():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        model (float[1, 1, 4, 8] images) => (float[1, 1, 2, 4] features, int64[1] width)
        <float[1, 1, 3, 3] filters = {1, 1, 1, 1, 1, 1, 1, 1, 1}> {
            width = Shape <start = 3, end = 4> (images)
            features = Conv <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], dilations = [1, 1]>
                (images, filters)
        }""")
    evaluator = ReferenceEvaluator(onnx_graph.pair_input_pixels(model))
    features, width = evaluator.run(None, {"images": np.ones((1, 2, 4, 4), np.float32)})
    assert (features.shape, width.tolist()) == ((1, 1, 2, 4), [8])


def test_a_checkpoint_that_was_trained_again_in_place_is_converted_again(trained_checkpoint, tmp_path):
    retrained, path, checksums = load_checkpoint(trained_checkpoint), tmp_path / "model.safetensors", set()
    for _ in range(2):
        retrained.network.head.levels[0].box_out.bias.data += 0.5
        retrained.save_safetensors(path)
        checksums.add(open_model(path).checksum)
    assert len(checksums) == 2
