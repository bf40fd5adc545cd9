"""INT8 calibration with NNCF."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from flawline.bundles import onnx_graph
from flawline.common.imports import import_onnxruntime, import_openvino
from flawline.common.progress import show_progress
from flawline.common.sequences import subsample_evenly
from flawline.errors import DataError, FrameError, require_extra
from flawline.images import list_images, read_image
from flawline.imaging.frames import convert_frame_to_tensor
from flawline.imaging.windows import Fit, plan_windows
from flawline.manifest import Manifest
from flawline_export.tensorrt.lowering import get_plugin_nodes, upgrade_opset

MIN_CALIBRATION_IMAGES = 16
MAX_CALIBRATION_IMAGES = 200

_PER_CHANNEL_OPSET = 13  # below this opset, NNCF uses one scale for all of a layer's filters
_DETAIL_POWER = 0.05  # power of a frame's pixel-to-pixel differences, relative to that of its brightness


def list_calibration_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, evenly subsampled to at most `MAX_CALIBRATION_IMAGES`."""
    if not directory.is_dir():
        raise DataError("no such directory", path=directory, hint="pass a directory of typical frames to --calibration")
    image_paths = list_images(directory)
    if len(image_paths) < MIN_CALIBRATION_IMAGES:
        raise DataError(
            f"contains {len(image_paths)} images, but INT8 calibration requires at least {MIN_CALIBRATION_IMAGES}",
            path=directory,
            hint="add typical frames that cover every defect class",
        )
    return subsample_evenly(image_paths, MAX_CALIBRATION_IMAGES)


def quantize_model(
    model: ModelProto, manifest: Manifest, image_paths: Sequence[Path], golden_frames: Sequence[np.ndarray]
) -> ModelProto:
    """Return the FP32 graph with Q/DQ pairs added and no other change. ADConv and HAM remain in floating point.

    Defects cause rare, large activations, so the ranges are the minimum and maximum over all inputs. Every tile of
    `golden_frames` is included, because `image_paths` may contain only good parts.
    """
    import_openvino(), import_onnxruntime()
    with require_extra("export"):
        import nncf
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    fit: Fit = "tile" if manifest.trained_on_tiles else "resize"

    def load_input(item: tuple[int, Path | np.ndarray]) -> dict[str, np.ndarray]:
        advance()
        tile_index, source = item
        frame = read_image(source) if isinstance(source, Path) else source
        try:
            return {onnx_graph.INPUT_NAME: convert_frame_to_tensor(frame, manifest, fit, tile_index)}
        except FrameError as error:
            raise error.with_path(source if isinstance(source, Path) else "golden frame") from error

    logging.getLogger("nncf").setLevel(logging.ERROR)  # nncf.set_log_level would also modify shared handlers
    tiles = [
        (tile_index, frame)
        for frame in golden_frames
        for tile_index in range(len(plan_windows(frame.shape[1::-1], manifest, fit)))
    ]
    sources = [*enumerate(image_paths), *tiles]
    model = upgrade_opset(
        onnx_graph.convert_float_tensors(onnx_graph.remove_quantizers(model), np.float32), _PER_CHANNEL_OPSET
    )
    # NNCF cannot run local functions: inline the plugin bodies, exclude them, then restore the plugin nodes.
    inlined_model = onnx_graph.inline_functions(model)
    native_names = {node.output[0] for node in model.graph.node if not node.domain}
    for node in inlined_model.graph.node:
        node.name = node.output[0]
    body_names = [node.name for node in inlined_model.graph.node if node.name not in native_names]
    with show_progress("Calibrating INT8", len(sources)) as advance, redirect_stdout(io.StringIO()):
        quantized = nncf.quantize(
            inlined_model,
            nncf.Dataset(sources, load_input),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(sources),
            ignored_scope=nncf.Scope(names=body_names, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                disable_bias_correction=True,
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
                backend_params={"compress_weights": False},
            ),
        )
    nodes = [node for node in quantized.graph.node if node.name not in body_names]
    onnx_graph.assign_repeated_field(model.graph.node, [*nodes, *get_plugin_nodes(model)])
    onnx_graph.assign_repeated_field(model.graph.initializer, quantized.graph.initializer)
    onnx_graph.remove_unused_nodes(model)
    _make_activations_unsigned(model)
    model = onnx_graph.remove_quantizers(model, {onnx_graph.INPUT_NAME})
    for node in model.graph.node:
        if node.op_type == "Conv" and onnx_graph.INPUT_NAME in node.input:
            _balance_rounding_errors(model, onnx_graph.get_weight_name(model, node))
    return model


def _balance_rounding_errors(model: ModelProto, weight_name: str) -> None:
    """Increase each first-layer filter's scale by up to 25%, so that its rounding errors cancel.

    Neighboring pixels are nearly equal, so the errors' sum is multiplied by the frame's brightness. Uncorrected, it
    exceeds the error of all the other layers.
    """
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    (scale,) = (tensors[node.input[1]] for node in model.graph.node if node.input[:1] == [weight_name])
    filters = numpy_helper.to_array(tensors[weight_name]).reshape(scale.dims[0], 1, -1)
    candidate_scales = (
        numpy_helper.to_array(scale)[:, None, None] * np.linspace(1, 1.25, 256, dtype=np.float32)[:, None]
    )
    errors = np.round(filters / candidate_scales) * candidate_scales - filters
    best_indices = (errors.sum(2) ** 2 + _DETAIL_POWER * (errors**2).sum(2)).argmin(1)
    scale.CopyFrom(
        numpy_helper.from_array(candidate_scales[np.arange(len(candidate_scales)), best_indices, 0], scale.name)
    )


def _make_activations_unsigned(model: ModelProto) -> None:
    """Convert zero points to uint8, keeping the ranges. OpenVINO 2026.5 miscomputes a Concat with signed ones."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] not in tensors:
            zero_point = tensors[node.input[2]]
            if zero_point.data_type == TensorProto.INT8:
                shifted = np.array(numpy_helper.to_array(zero_point).astype(int) + 128, np.uint8)
                zero_point.CopyFrom(numpy_helper.from_array(shifted, zero_point.name))
