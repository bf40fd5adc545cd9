import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from flawline import Detector
from flawline.backends.cpu import loader, model_builder
from flawline.backends.cpu.saturation import requantize_weights, split_weights
from flawline.bundles import onnx_graph
from flawline.bundles.bundle import Bundle
from flawline.errors import ParityError
from flawline.images import read_image, write_image
from flawline.inference.parity import check_parity
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Detections
from flawline_export import bundling
from flawline_export.bundling import BundleSource, export_model
from flawline_export.graph.quantization import MIN_CALIBRATION_IMAGES
from flawline_export.tensorrt.builder import build_plan
from flawline_export.tensorrt.lowering import lower_graph, upgrade_opset
from flawline_train.data.loader import load_dataset
from flawline_train.evaluation.metrics import MIN_EVAL_THRESHOLD, score_detections


@pytest.fixture
def calibration_directory(simulated_data, tmp_path):
    (directory := tmp_path / "교정 ø").mkdir()
    for path in sorted((simulated_data / "images" / "train").iterdir())[:MIN_CALIBRATION_IMAGES]:
        shutil.copy(path, directory)
    return directory


def test_int8_loses_at_most_one_map50_point(trained_bundle, int8_bundle, simulated_data, tmp_path):
    samples, scores = load_dataset(simulated_data).val, []
    for path in (trained_bundle, int8_bundle):
        bundle = (
            Bundle.open_directory(path)
            .copy_to_directory(tmp_path / path.name)
            .save_thresholds([MIN_EVAL_THRESHOLD] * 3)
        )
        with Detector(bundle, "cpu") as detector:
            results = [detector(sample.read_pixels(8)) for sample in samples]
        detections = [Detections(result.boxes, result.scores, result.class_ids) for result in results]
        scores.append(score_detections(samples, detections, bundle.manifest).map50)
    assert "int8" in detector.backend
    assert scores[0] > 0.8 and scores[1] >= scores[0] - 0.01


def test_the_first_layers_rounding_errors_cancel(int8_bundle):
    model = onnx.load(int8_bundle / "model.onnx")
    weights, name = onnx_graph.get_initializer_arrays(model), "backbone.stem.conv.weight"
    (scales,) = (weights[node.input[1]] for node in model.graph.node if name in node.input)
    levels = weights[name].reshape(len(scales), -1) / scales[:, None]
    assert np.abs(levels.round()).max() <= 64  # or a CPU with no VNNI saturates on bright pixels
    expected_random_error = np.sqrt(levels.shape[1] / 12)  # standard deviation of a sum of uniform rounding errors
    assert np.sqrt(np.square((levels.round() - levels).sum(1)).mean()) < expected_random_error / 5


@pytest.mark.parametrize("transform", [None, requantize_weights, split_weights])
def test_every_convolution_runs_on_integers_on_the_cpu(int8_bundle, transform):
    from flawline.backends.cpu.model_builder import build_models, openvino

    bundle, core = Bundle.open_directory(int8_bundle), openvino.Core()
    compiled = core.compile_model(build_models(core, bundle.read_verified_file(), bundle.manifest, transform)[0], "CPU")
    layers = [layer.get_rt_info() for layer in compiled.get_runtime_model().get_ops()]
    types = {
        layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
    }
    assert types and types <= {"u8", "i8"}


def add_quantizer(model, name, scale, zero_point):
    parameters = [f"{name}/scale", f"{name}/zero_point"]
    model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, (scale, zero_point)), parameters))
    for operator, source, output in zip(
        onnx_graph.QUANTIZER_OPS, (name, f"{name}/q"), (f"{name}/q", f"{name}/dq"), strict=True
    ):
        model.graph.node.append(onnx.helper.make_node(operator, [source, *parameters], [output], axis=0))


def build_quantized_model(weights, group=1):
    """Return a model with box and class logits from two convolutions that share `weights`.

    The activations equal the grayscale input's pixels.
    """
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        model (float[1, 1, 32, 32] images) => (float[1, 16, 4] box_logits, float[1, 16, 4] class_logits)
        <int64[3] shape = {{1, 4, 16}}> {{
            features = Conv <strides = [8, 8]> (images, stem)
            boxes = Conv <auto_pad = "SAME_UPPER", group = {group}> ("features/dq", "weights/dq")
            classes = Conv <auto_pad = "SAME_UPPER", group = {group}> ("features/dq", "weights/dq")
            box_rows = Reshape (boxes, shape)
            class_rows = Reshape (classes, shape)
            box_logits = Transpose <perm = [0, 2, 1]> (box_rows)
            class_logits = Transpose <perm = [0, 2, 1]> (class_rows)
        }}""")
    stem = np.ones((weights.shape[1] * group, 1, 1, 1), np.float32)
    model.graph.initializer.extend(map(numpy_helper.from_array, (stem, weights), ("stem", "weights")))
    add_quantizer(model, "features", np.float32(1 / 255), np.uint8(0))
    add_quantizer(model, "weights", np.abs(weights).max((1, 2, 3)) / 127, np.zeros(len(weights), np.int8))
    onnx_graph.remove_unused_nodes(model)
    return model


def write_saturating_bundle(path):
    """On a white frame, every activation is 255 and every integer weight is 127."""
    model = build_quantized_model(np.full((4, 16, 1, 1), 1 / 8, np.float32))
    settings = {"input_size": (32, 32), "channels": 1, "strides": (8,), "box_bins": 1, "precision": "int8"}
    manifest = Manifest(architecture="test", classes=list("abcd"), thresholds=[0.6] * 4, **settings)
    frames = [np.full((32, 32), level, np.uint8) for level in (255, 0)]
    return Bundle.write_directory(path, model.SerializeToString(), manifest, frames)


def run_class_logits(model, images):
    core, settings = model_builder.openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)(images)["class_logits"]


def test_full_range_weights_and_activations_do_not_saturate(tmp_path):
    bundle = write_saturating_bundle(tmp_path / "bundle")
    for _ in ("compiled", "cached"):
        with closing(loader.open_cpu_backend(bundle)) as backend:
            assert backend.precision == "int8"
            assert check_parity(backend, bundle.golden(), bundle.manifest).logit < 0.05


def test_saturation_is_detected_only_where_it_occurs():
    model = build_quantized_model(np.ones((4, 32, 1, 1), np.float32))
    logits = run_class_logits(model, np.ones((1, 1, 32, 32), np.float32))
    assert loader.detect_int8_saturation(model_builder.openvino.Core()) == (not np.allclose(logits, 32))


@pytest.mark.parametrize(("channel_count", "kernel_size"), [(16, 1), (64, 3), (7, 3)])
def test_transformed_weights_give_exact_integer_sums(channel_count, kernel_size):
    shape = 4, channel_count, kernel_size, kernel_size
    weights = np.random.default_rng(0).uniform(-0.5, 1, shape).astype(np.float32)
    model, images = build_quantized_model(weights), np.ones((1, 1, 32, 32), np.float32)
    for transform, convert_to_reference in (split_weights, model), (requantize_weights, requantize_weights(model)):
        (expected,) = ReferenceEvaluator(upgrade_opset(convert_to_reference, 19)).run(
            ["class_logits"], {"images": images}
        )
        np.testing.assert_allclose(run_class_logits(transform(model), images), expected, atol=1e-3)


@pytest.mark.parametrize("group", [1, 2])
def test_requantization_keeps_filter_sums_and_more_than_7_bits(group):
    weights = np.random.default_rng(0).normal(size=(4, 32, 3, 3)).astype(np.float32)
    tensors = onnx_graph.get_initializer_arrays(requantize_weights(build_quantized_model(weights, group)))
    scales = tensors["weights/scale"][:, None, None, None]
    integers = np.round(tensors["weights"] / scales)
    errors = integers - weights / scales
    assert np.abs(integers[:, ::2] + integers[:, 1::2]).max() * 255 < 2**15
    assert np.abs(integers).max((1, 2, 3)).min() > 64
    assert np.abs(errors).max() < 1 and np.abs(errors.sum((1, 2, 3))).max() <= 0.501


@pytest.mark.parametrize(
    ("weights", "group", "transform"),
    [
        (np.tile([1, -1], (4, 8))[..., None, None], 1, requantize_weights),  # each pair sums to 0
        (np.ones((4, 1, 3, 3)), 4, requantize_weights),  # depthwise, so there are no pairs
        (np.ones((4, 8, 1, 1)), 2, split_weights),
    ],
)
def test_layers_that_a_transform_does_not_apply_to_are_unchanged(weights, group, transform):
    model = build_quantized_model(weights.astype(np.float32), group)
    assert transform(model) == model


@pytest.mark.parametrize(
    ("saturates", "expected", "warning"),
    [
        (True, [requantize_weights], ""),
        (True, [requantize_weights, split_weights], "using split weights"),
        (True, [requantize_weights, split_weights, None], "using weights that can saturate"),
        (False, [None], ""),
        (False, [None, requantize_weights], ""),
    ],
)
def test_each_weight_transform_is_tried_until_one_passes(saturates, expected, warning, tmp_path, monkeypatch, caplog):
    bundle, transforms, build_models = write_saturating_bundle(tmp_path / "bundle"), [], model_builder.build_models

    def record_transform(core, content, manifest, transform):
        transforms.append(transform)
        return build_models(core, content, manifest, transform)

    def fail_until_last_transform(*args, **options):
        if len(transforms) < len(expected):
            raise ParityError("score error too large", hint="export again")

    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_builder, "build_models", record_transform)
    monkeypatch.setattr(loader, "check_parity", fail_until_last_transform)
    monkeypatch.setattr(loader, "detect_int8_saturation", lambda core: saturates)
    loader.open_cpu_backend(bundle).close()
    assert transforms == expected
    assert warning in caplog.text if warning else "VNNI" not in caplog.text


def test_cpus_that_differ_only_in_saturation_do_not_share_a_cache_entry(tmp_path, monkeypatch):
    bundle = write_saturating_bundle(tmp_path / "bundle")
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "cache"))
    for saturates in (True, False):
        monkeypatch.setattr(loader, "detect_int8_saturation", lambda core, saturates=saturates: saturates)
        loader.open_cpu_backend(bundle).close()
    assert len(list((tmp_path / "cache" / "openvino").iterdir())) == 2


def test_tensorrt_gets_symmetric_quantizers_and_builds_int8_layers(rtx, int8_bundle):
    model = onnx.load(int8_bundle / "model.onnx")
    lowered = lower_graph(model, 1, (640, 640), "int8", None)
    weights = onnx_graph.get_initializer_arrays(lowered)
    zero_points = [weights[node.input[2]] for node in lowered.graph.node if node.op_type in onnx_graph.QUANTIZER_OPS]
    assert zero_points and all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)
    first_layer, *other_layers = (
        layer for layer in build_plan(model, (640, 640), "int8").layers if layer.layer_type == "correlation"
    )
    assert set(first_layer.inputs.values()) == {"Half"}
    assert {dtype for layer in other_layers for dtype in layer.inputs.values()} == {"Int8"}


def test_ahf_keeps_its_plugins(rtx, ahf_bundle, cli, calibration_directory, tmp_path):
    options = ["--int8", "--calibration", calibration_directory, "--plugins", "all", "--out", tmp_path / "out"]
    summary = cli.get_json("build", ahf_bundle, *options)
    assert (summary["precision"], summary["plugin_layers"]) == ("int8", 8)


def test_float_model_can_be_restored_from_int8(int8_bundle, trained_bundle, tmp_path):
    restored = export_model(int8_bundle, tmp_path / "out", precision="fp16")
    assert np.array_equal(restored.golden().class_logits, Bundle.open_directory(trained_bundle).golden().class_logits)
    assert not any(
        node.op_type in onnx_graph.QUANTIZER_OPS
        for node in onnx.load_from_string(restored.read_verified_file()).graph.node
    )


def test_16_bit_frame_is_not_truncated_to_8_bits(trained_bundle, calibration_directory, part_frames, tmp_path):
    source = BundleSource.from_bundle(Bundle.open_directory(trained_bundle)).replace_manifest_fields(bit_depth=16)
    replace(source, golden_frames=[frame * np.uint16(257) for frame in source.golden_frames]).write_bundle(
        tmp_path / "deep"
    )
    for path in calibration_directory.iterdir():
        write_image(path, read_image(path) * np.uint16(257))
    bundle = export_model(
        tmp_path / "deep", tmp_path / "out", precision="int8", calibration_directory=calibration_directory
    )
    frame = part_frames[0] * np.uint16(257)
    with Detector(bundle, "cpu") as detector:  # an offset of 100 would round to 0 in 8 bits
        assert not np.array_equal(detector(frame).scores, detector(frame + 100).scores)


def test_a_golden_defect_in_any_tile_sets_the_ranges(trained_bundle, part_frames):
    source = BundleSource.from_bundle(Bundle.open_directory(trained_bundle))
    profile = source.manifest.training_frames.model_copy(update={"tiled": True, "scale": 1})
    manifest, scales = source.replace_manifest_fields(training_frames=profile).manifest, []
    for last_tile in (part_frames[1], part_frames[0]):
        model = bundling.quantize_model(source.model, manifest, [], [np.hstack([part_frames[1]] * 3 + [last_tile])])
        weights = onnx_graph.get_initializer_arrays(model)
        scales.append([weights[node.input[1]].max() for node in model.graph.node if node.op_type == "QuantizeLinear"])
    assert np.divide(scales[1], scales[0]).max() > 1.2


def test_unrepresentative_calibration_fails_the_parity_check(
    trained_bundle, calibration_directory, tmp_path, monkeypatch
):
    quantize_model, black_frame = bundling.quantize_model, np.zeros((128, 128), np.uint8)
    for path in calibration_directory.iterdir():
        write_image(path, black_frame)
    export_model(
        trained_bundle, tmp_path / "saved", precision="int8", calibration_directory=calibration_directory
    )  # the golden frames set the ranges
    monkeypatch.setattr(
        bundling, "quantize_model", lambda model, manifest, paths, _: quantize_model(model, manifest, paths, [])
    )
    with pytest.raises(ParityError, match="calibrate on more images"):
        export_model(trained_bundle, tmp_path / "out", precision="int8", calibration_directory=calibration_directory)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), f"contains {MIN_CALIBRATION_IMAGES - 1} images, but INT8 calibration requires"),
        (lambda path: shutil.rmtree(path.parent), "no such directory"),
        (lambda path: path.write_bytes(b""), "{path}: empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "{path}: the image is truncated"),
        (lambda path: write_image(path, np.full((128, 128), 40000, np.uint16)), "{path}: "),
    ],
)
def test_invalid_calibration_images_are_reported(
    trained_bundle, cli, calibration_directory, tmp_path, corrupt, message
):
    corrupt(path := max(calibration_directory.iterdir()))
    error_message = cli.get_error(
        "export", trained_bundle, "--int8", "--calibration", calibration_directory, "--out", tmp_path / "out"
    )
    assert message.format(path=path) in error_message


def test_calibration_option_requires_int8(trained_bundle, cli, calibration_directory, tmp_path):
    assert "add --int8" in cli.get_error(
        "export", trained_bundle, "--calibration", calibration_directory, "--out", tmp_path / "o"
    )


def test_converting_int8_to_fp16_invalidates_the_threshold_calibration(int8_bundle, tmp_path):
    calibrated_bundle = (
        Bundle.open_directory(int8_bundle)
        .copy_to_directory(tmp_path / "calibrated")
        .save_thresholds([0.3] * 3, {"supported": True})
    )
    record = export_model(calibrated_bundle.path, tmp_path / "out", precision="fp16").contents.calibration
    assert not record["supported"] and "in INT8" in record["notes"][0]
