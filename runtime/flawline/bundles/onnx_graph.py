"""Transforms of a bundle's ONNX graph. Each returns a new model unless its docstring says otherwise.

The stored graph is FP16 or FP32 throughout, with symbolic sizes. Local functions define its ADConv and HAM nodes.
An INT8 graph is the FP32 graph plus Q/DQ pairs on activations and weights, so removing them restores the original.
The input has no Q/DQ pair: 8-bit pixels are already integers, and higher bit depths must not be truncated to 8 bits.

The passes edit the protobuf directly: onnx-ir's import and conversions would slow down a cold `Detector` start.
"""

from collections.abc import Container, Iterable, Sequence
from copy import deepcopy

import numpy as np
import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from flawline.errors import ModelError
from flawline.imaging.geometry import Size

INPUT_NAME = "images"
OUTPUT_NAMES = ("box_logits", "class_logits")
QUANTIZER_OPS = ("QuantizeLinear", "DequantizeLinear")

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_PAIRABLE_STEM_ATTRIBUTES = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "dilations": [1, 1]}


def convert_to_portable(model: ModelProto) -> ModelProto:
    """Return the graph that a CPU runtime compiles: standard operators in FP32, with any Q/DQ pairs."""
    return convert_float_tensors(inline_functions(model), np.float32)


def convert_to_reference(model: ModelProto) -> ModelProto:
    """Return the graph that every backend is compared with: standard operators in FP32, without Q/DQ pairs."""
    return remove_quantizers(convert_to_portable(model))


def inline_functions(model: ModelProto) -> ModelProto:
    """Replace each call of a local function with its body."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else copy_onnx_model(model)
    domains = {"", *(node.domain for node in model.graph.node)}
    assign_repeated_field(model.opset_import, [opset for opset in model.opset_import if opset.domain in domains])
    return model


def fix_input_shape(model: ModelProto, batch_size: int, size: Size) -> ModelProto:
    """Set the input's `batch_size` and `size` (width, height). Raise `ModelError` if one is fixed differently."""
    model = copy_onnx_model(model)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    for name, dim, requested in (
        ("batch", dims[0], batch_size),
        ("height", dims[2], size[1]),
        ("width", dims[3], size[0]),
    ):
        if dim.dim_value not in (0, requested):
            raise ModelError(
                f"the model's {name} is fixed at {dim.dim_value}, but {requested} was requested",
                hint="export it again at that size, or with dynamic=True",
            )
        dim.dim_value = requested
    return model


def convert_float_tensors(model: ModelProto, dtype: type[np.floating]) -> ModelProto:
    """Convert every floating-point tensor to `dtype`, except those that ONNX requires to be FP32."""
    model = copy_onnx_model(model)
    graph, element_type = model.graph, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    fp32_only_names = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append((node.output[0], attribute.t))
            elif node.op_type == "Cast" and attribute.name == "to" and attribute.i in _FLOAT_TYPES:
                attribute.i = TensorProto.FLOAT if node.output[0] in fp32_only_names else element_type
    for name, tensor in tensors:
        if tensor.data_type in _FLOAT_TYPES and tensor.data_type != element_type and name not in fp32_only_names:
            values = numpy_helper.to_array(tensor)
            if (max_magnitude := float(np.abs(values).max(initial=0))) > float(np.finfo(dtype).max):
                raise ModelError(
                    f"weight {name} reaches {max_magnitude:.3g}, which overflows {dtype.__name__}", hint="use --fp32"
                )
            tensor.CopyFrom(numpy_helper.from_array(values.astype(dtype), tensor.name))
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = element_type
    del graph.value_info[:]
    return model


def remove_quantizers(model: ModelProto, tensor_names: Container[str] | None = None) -> ModelProto:
    """Remove the Q/DQ pairs on `tensor_names`, or all pairs if it is None."""
    model = copy_onnx_model(model)
    unquantized_names: dict[str, str] = {}
    for node in model.graph.node:
        node.input[:] = [unquantized_names.get(name, name) for name in node.input]
        if node.op_type in QUANTIZER_OPS and (tensor_names is None or node.input[0] in tensor_names):
            unquantized_names[node.output[0]] = node.input[0]
    remove_unused_nodes(model)
    return model


def pair_input_pixels(model: ModelProto) -> ModelProto:
    """Reshape a grayscale input to (B, 2, H, W / 2) if its only consumer is a 3x3 convolution with stride 2.

    The two channels are the even and odd columns, so the channels-last memory layout is unchanged. A CPU multiplies
    several channels per instruction, and runs the layer twice as fast. The input shape must be fixed.
    """
    model = copy_onnx_model(model)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    for node in model.graph.node:
        if node.op_type == "Shape" and node.input[0] == INPUT_NAME:  # must keep returning the unpaired shape
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            shape = [dim.dim_value for dim in dims][bounds.get("start") : bounds.get("end")]
            node.CopyFrom(helper.make_node("Constant", [], node.output, value_ints=shape))
    stem, *other_consumers = (node for node in model.graph.node if INPUT_NAME in node.input)
    if other_consumers or stem.op_type != "Conv" or dims[1].dim_value != 1 or dims[3].dim_value % 2:
        return model
    attributes = {attribute.name: list(attribute.ints) for attribute in stem.attribute}
    if any(attributes.get(name) != values for name, values in _PAIRABLE_STEM_ATTRIBUTES.items()):
        return model
    filters = next(tensor for tensor in model.graph.initializer if tensor.name == get_weight_name(model, stem))
    taps = np.pad(numpy_helper.to_array(filters)[:, 0], ((0, 0), (0, 0), (1, 0)))  # columns -2 to 1
    filters.CopyFrom(numpy_helper.from_array(taps.reshape(-1, 3, 2, 2).transpose(0, 3, 1, 2), filters.name))
    assign_repeated_field(
        stem.attribute, [helper.make_attribute("strides", [2, 1]), helper.make_attribute("pads", [1, 1, 1, 0])]
    )
    dims[1].dim_value, dims[3].dim_value = 2, dims[3].dim_value // 2
    return model


def get_weight_name(model: ModelProto, convolution: NodeProto) -> str:
    """Return the name of the initializer with the filters of `convolution`, looking through any Q/DQ pair."""
    quantizer_nodes = find_ancestor_nodes(model, convolution.input[1:2])
    return quantizer_nodes[0].input[0] if quantizer_nodes else convolution.input[1]


def find_ancestor_nodes(model: ModelProto, tensor_names: Sequence[str]) -> list[NodeProto]:
    """Return the nodes that `tensor_names` depend on, in depth-first postorder with inputs visited in order."""
    producers = {name: node for node in model.graph.node for name in node.output if name}
    nodes: list[NodeProto] = []
    pending: list[str | NodeProto] = list(reversed(tensor_names))
    while pending:
        item = pending.pop()
        if not isinstance(item, str):
            nodes.append(item)
        elif (node := producers.get(item)) is not None:
            for name in node.output:
                producers.pop(name, None)
            pending += [node, *reversed(node.input)]
    return nodes


def remove_unused_nodes(model: ModelProto) -> None:
    """Remove the nodes and initializers that no output depends on, and sort the nodes topologically, in place."""
    graph = model.graph
    assign_repeated_field(graph.node, find_ancestor_nodes(model, [value.name for value in graph.output]))
    used_names = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    del graph.value_info[:]


def get_initializer_arrays(model: ModelProto) -> dict[str, np.ndarray]:
    """Return the initializers by name. A flawline export names them after the fused network's parameters."""
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def copy_onnx_model(model: ModelProto) -> ModelProto:
    return deepcopy(model)


def assign_repeated_field(field: object, items: Iterable[object]) -> None:
    """Assign to the repeated protobuf `field` in place. `items` may be elements of `field`."""
    items = list(items)
    del field[:]  # type: ignore[attr-defined]
    field.extend(items)  # type: ignore[attr-defined]
