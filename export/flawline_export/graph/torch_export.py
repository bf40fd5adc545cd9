"""Exports a PyTorch network as an ONNX graph with symbolic sizes, in which each ADConv and HAM is one node."""

import logging
import warnings
from functools import partial
from typing import Any

import onnx
import onnx.parser
from onnx import ModelProto

from flawline.bundles.onnx_graph import INPUT_NAME, OUTPUT_NAMES, remove_unused_nodes
from flawline.errors import require_extra
from flawline_kernels.contract import NAMESPACE, VERSION

with require_extra("export"):
    import onnx_ir
    import onnxsim
    import torch
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript.optimizer import fold_constants
    from torch import Tensor

    from flawline_train.models import STRIDES, Network
    from flawline_train.models.attention import HAM
    from flawline_train.models.downsample import ADConv

OPSET = 18  # the lowest that torch's exporter generates without a version conversion

# The portable definitions of the plugins. They contain no float constants, so they suit both FP16 and FP32 graphs.
_FUNCTION_BODIES = {
    "ADConv": """
        ADConv <dilations, pads, group> (x, dilated, depthwise, pointwise, bias) => (y) {
            dilated_output = Conv <strides = [2, 2], dilations: ints = @dilations, pads: ints = @pads> (x, dilated)
            depthwise_output = Conv <pads = [1, 1, 1, 1], group: int = @group> (dilated_output, depthwise)
            pointwise_output = Conv (depthwise_output, pointwise, bias)
            gate = Sigmoid (pointwise_output)
            y = Mul (pointwise_output, gate)
        }""",
    "HAM": """
        HAM (x, spatial, squeeze, excite) => (y) {
            channel_axis = Constant <value = int64[1] {1}> ()
            pixel_max = ReduceMax (x, channel_axis)
            pixel_mean = ReduceMean (x, channel_axis)
            pixel_summary = Concat <axis = 1> (pixel_max, pixel_mean)
            pixel_logits = Conv <pads = [3, 3, 3, 3]> (pixel_summary, spatial)
            pixel_gate = Sigmoid (pixel_logits)
            channel_mean = GlobalAveragePool (x)
            squeezed = Conv (channel_mean, squeeze)
            hidden = Relu (squeezed)
            channel_logits = Conv (hidden, excite)
            channel_gate = Sigmoid (channel_logits)
            gated = Mul (x, pixel_gate)
            y = Mul (gated, channel_gate)
        }""",
}


def export_onnx_graph(network: Network, channels: int) -> ModelProto:
    """Return the simplified FP32 graph of the fused network. Initializers are named after its parameters."""
    fused = network.build_fused_copy().float().cpu().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload, unused-ignore]
    for layer in fused.modules():
        if isinstance(layer, ADConv | HAM):
            layer.forward = partial(_emit_plugin_node, layer)  # type: ignore[method-assign]
    # Multiples of the largest stride keep the symbolic sizes simple, which halves the capture time.
    stride, dim = max(STRIDES), torch.export.Dim
    dynamic_dims = {0: dim("batch"), 2: stride * dim("rows"), 3: stride * dim("columns")}
    images = torch.zeros(2, channels, 3 * stride, 4 * stride)  # torch treats any dimension of size 1 as a constant
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about operators of torchvision, which is unused
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # raised by torch 2.11's own pytree code
        program = torch.onnx.export(
            torch.export.export(fused, (images,), dynamic_shapes=(dynamic_dims,)),  # raises on a constant size
            dynamo=True,
            opset_version=OPSET,
            optimize=False,  # the optimizer merges equal weights, which loses their names
            verbose=False,
            input_names=[INPUT_NAME],
            output_names=list(OUTPUT_NAMES),
        )
    assert program is not None
    _make_reshapes_constant(program.model.graph)
    fold_constants(program.model)  # also replaces SplitToSequence, which TensorRT does not support, with Split
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
    model = program.model_proto
    header = f'<domain: "{NAMESPACE}", opset_import: ["": {OPSET}]>'
    custom_nodes = [node for node in model.graph.node if node.domain == NAMESPACE]
    for index, node in enumerate(custom_nodes):
        node.name = f"{node.op_type}_{index}"  # TensorRT's logs and profiles show this name
    op_types = sorted({node.op_type for node in custom_nodes})
    model.functions.extend(onnx.parser.parse_function(header + _FUNCTION_BODIES[name]) for name in op_types)
    model, _ = onnxsim.simplify(model, skipped_optimizers=["eliminate_duplicate_initializer"])
    remove_unused_nodes(model)
    for value in (*model.graph.input, *model.graph.output):
        dim_names = {0: "batch", 2: "height", 3: "width"} if value.name == INPUT_NAME else {0: "batch", 1: "anchors"}
        for axis, name in dim_names.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    return model


def _make_reshapes_constant(graph: onnx_ir.Graph) -> None:
    """Express each Reshape's target with 0 (copy the dimension) and -1 (infer it) where possible, in place.

    torch computes targets from the image's shape, which would stop the CPU backend from running box layers on patches.
    """
    for node in list(graph):
        if node.op_type == "Reshape" and (source := node.inputs[0]) and source.shape and node.outputs[0].shape:
            input_dims = dict(enumerate(source.shape))
            target = [
                dim if isinstance(dim, int) else 0 if dim == input_dims.get(axis) else -1
                for axis, dim in enumerate(node.outputs[0].shape)
            ]
            if target.count(-1) <= 1:
                graph.insert_before(node, constant := onnx_ir.node("Constant", [], {"value_ints": target}))
                node.replace_input_with(1, constant.outputs[0])
                node.attributes.pop("allowzero", None)


def _emit_plugin_node(layer: ADConv | HAM, x: Tensor) -> Tensor:
    """Replace `layer.forward` during the export. The result has a shape and no values."""
    attributes: dict[str, Any] = {"plugin_namespace": NAMESPACE, "plugin_version": VERSION}
    shape = list(x.shape)
    if isinstance(layer, ADConv):
        dilation, channels = layer.dilated.dilation[0], layer.dilated.out_channels
        attributes |= {"dilations": [dilation] * 2, "pads": [dilation] * 4, "group": channels}
        shape[1:] = channels, *((length + 1) // 2 for length in shape[2:])
    operator, inputs = f"{NAMESPACE}::{type(layer).__name__}", [x, *layer.parameters()]
    return torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=x.dtype, shape=shape, version=1)
