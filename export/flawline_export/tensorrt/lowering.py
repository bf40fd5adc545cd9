"""Lowers a bundle's graph for TensorRT's parser: fixed shape, final element types and packed plugin weights."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference, version_converter

from flawline.bundles import onnx_graph
from flawline.errors import ModelError
from flawline.imaging.geometry import Size
from flawline.manifest import Precision
from flawline_kernels.contract import NAMESPACE, VERSION, ADConvShape, Format, HAMShape, pack_adconv, pack_ham
from flawline_kernels.errors import UnsupportedShapeError
from flawline_kernels.ops import adconv, ham
from flawline_kernels.ops.tilings import get_candidate_tilings

_SUMMING_OPS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_FP16_QUANTIZER_OPSET = 19


def get_plugin_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for node in model.graph.node if node.domain == NAMESPACE]


def count_plugin_launches(model: ModelProto) -> int:
    """Return the number of kernels that the plugins of a bundle's graph launch per inference."""
    weights, launch_count = onnx_graph.get_initializer_arrays(model), 0
    for node in get_plugin_nodes(model):
        if node.op_type == "ADConv":
            out_channels, in_channels, *_ = weights[node.input[1]].shape
            launch_count += len(adconv.get_adconv_kernel_names(get_candidate_tilings(in_channels, out_channels)[0]))
        else:
            launch_count += len(ham.get_ham_kernel_names(get_candidate_tilings(len(weights[node.input[3]]))[0]))
    return launch_count


def upgrade_opset(model: ModelProto, min_version: int) -> ModelProto:
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    return version_converter.convert_version(model, min_version) if version < min_version else model


def lower_graph(
    model: ModelProto, batch_size: int, size: Size, precision: Precision, plugin_format: Format | None
) -> ModelProto:
    """Return the graph that TensorRT parses. If `plugin_format` is None, ADConv and HAM become native layers."""
    model = onnx_graph.fix_input_shape(model, batch_size, size)
    model = onnx_graph.remove_quantizers(model, _find_fp16_tensors(model) if precision == "int8" else None)
    if plugin_format is None:
        model = onnx_graph.inline_functions(model)
    else:
        _prepare_plugins(model, plugin_format)
    if precision == "int8":
        _make_quantizers_symmetric(model)
        model = upgrade_opset(model, _FP16_QUANTIZER_OPSET)
    model = onnx_graph.convert_float_tensors(model, np.float32 if precision == "fp32" else np.float16)
    if precision != "fp32":
        _cast_sums_to_fp32(model)
    onnx_graph.remove_unused_nodes(model)
    return model


def _prepare_plugins(model: ModelProto, plugin_format: Format) -> None:
    inferred_graph = shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*inferred_graph.input, *inferred_graph.value_info)
    }
    weights, chained_names = onnx_graph.get_initializer_arrays(model), _find_chained_tensors(model)
    for node in get_plugin_nodes(model):
        batch_size, channels, height, width = shapes[node.input[0]]
        node_weights = [weights[name] for name in node.input[1:]]
        fields = {"format": int(plugin_format)}
        try:
            if node.op_type == "ADConv":
                fields["dilation"] = helper.get_node_attr_value(node, "dilations")[0]
                fields["linear"] = (node.input[0] in chained_names) + 2 * (node.output[0] in chained_names)
                ADConvShape(batch_size, channels, height, width, len(node_weights[0]), fields["dilation"])
                packed_weights = pack_adconv(*node_weights)
            else:
                HAMShape(batch_size, channels, height, width)
                packed_weights = pack_ham(*node_weights)
        except UnsupportedShapeError as error:
            raise ModelError(str(error)) from error
        node.input[1:] = [
            _add_initializer(model, f"{node.output[0]}/{role}", values) for role, values in packed_weights.items()
        ]
        attributes = {**fields, "plugin_namespace": NAMESPACE, "plugin_version": VERSION}
        onnx_graph.assign_repeated_field(node.attribute, [helper.make_attribute(*item) for item in attributes.items()])
    del model.functions[:]  # without a fallback body, the parser must find the plugin or fail


def _find_chained_tensors(model: ModelProto) -> set[str]:
    """Return the ADConv outputs that only ADConv nodes consume. A linear format at both ends avoids a copy."""
    adconv_outputs = {node.output[0] for node in model.graph.node if node.op_type == "ADConv"}
    return adconv_outputs - {name for node in model.graph.node if node.op_type != "ADConv" for name in node.input}


def _find_fp16_tensors(model: ModelProto) -> set[str]:
    """Return the tensors that an INT8 engine leaves unquantized.

    These are the first layer's weights, since its input is FP16, and tensors that only Add nodes consume, so that
    TensorRT fuses the addition into the producing layer.
    """
    nodes = model.graph.node
    stem_weights = {
        onnx_graph.get_weight_name(model, node)
        for node in nodes
        if node.op_type == "Conv" and onnx_graph.INPUT_NAME in node.input
    }
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in onnx_graph.QUANTIZER_OPS}
    origins = {name: sources[source] for name, source in sources.items() if source in sources}
    non_add_inputs = {origins.get(name) for node in nodes if node.op_type != "Add" for name in node.input}
    return stem_weights | (set(origins.values()) - non_add_inputs)


def _make_quantizers_symmetric(model: ModelProto) -> None:
    """Widen each range to a symmetric one, since TensorRT accepts only signed values with a zero point of 0."""
    weights = onnx_graph.get_initializer_arrays(model)
    for node in model.graph.node:
        if node.op_type in onnx_graph.QUANTIZER_OPS:
            scale, zero_point = (weights[name] for name in node.input[1:])
            if zero_point.dtype != np.int8 or zero_point.any():
                limits, offset = np.iinfo(zero_point.dtype), zero_point.astype(np.float32)
                scale = scale * np.maximum(limits.max - offset, offset - limits.min) / 127
            scale = np.maximum(scale, np.finfo(np.float16).smallest_subnormal).astype(np.float32)
            node.input[1:] = [
                _add_initializer(model, f"{node.output[0]}/scale", scale),
                _add_initializer(model, f"{node.output[0]}/zero", np.zeros_like(zero_point, np.int8)),
            ]


def _cast_sums_to_fp32(model: ModelProto) -> None:
    """Compute reductions in FP32, since a feature map's sum can overflow FP16 when its mean does not."""
    for node in [node for node in model.graph.node if node.op_type in _SUMMING_OPS]:
        source, result = node.input[0], node.output[0]
        node.input[0], node.output[0] = f"{result}/terms", f"{result}/fp32"
        model.graph.node.append(helper.make_node("Cast", [source], node.input[:1], to=TensorProto.FLOAT))
        model.graph.node.append(helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT16))


def _add_initializer(model: ModelProto, name: str, values: np.ndarray) -> str:
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return name
