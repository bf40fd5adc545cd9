"""Splits a bundle's ONNX graph into OpenVINO models: a trunk for the class logits, and a box branch per level.

Most frames have no candidate at most levels, so running a branch only around candidates saves up to a sixth of
YOLOv8's inference time.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
import onnx

from flawline.backends.cpu.infer_requests import HALO_SIZE, PATCH_SIZE
from flawline.bundles import onnx_graph
from flawline.common.imports import import_openvino
from flawline.manifest import Manifest

openvino = import_openvino()
ops = openvino.opset13

_ELEMENTWISE_OPS = "Add", "Multiply", "Subtract", "Sigmoid", "Swish", "Relu", "Convert", "FakeQuantize"
_LOCAL_OPS = {"Parameter", "Transpose", "Convolution", "Reshape", "Result", *_ELEMENTWISE_OPS}


def build_models(
    core: Any, content: bytes, manifest: Manifest, transform: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
) -> list[Any]:
    """Return the trunk, the branches by increasing stride, then patch-sized copies of the first branches.

    The trunk accepts (1, H, W, C) integers, grayscale or RGB. Its outputs are the class logits and one feature map
    per branch, or the class logits and the box logits if there are no branches. `transform` is applied to the
    portable graph.
    """
    graph = onnx_graph.fix_input_shape(
        onnx_graph.convert_to_portable(onnx.load_from_string(content)), 1, manifest.input_size
    )
    if transform:
        graph = transform(graph)
    model = core.read_model(onnx_graph.pair_input_pixels(graph).SerializeToString())
    pixels = _add_pixel_input(model, manifest)
    boxes, scores = (model.output(name).get_node().input_value(0) for name in onnx_graph.OUTPUT_NAMES)
    trunk_node_names = {node.get_name() for node in openvino.Model([scores], [pixels]).get_ops()}
    levels = boxes.get_node().input_values() if boxes.get_node().get_type_name() == "Concat" else []
    branch_inputs = [_find_branch_inputs(level, trunk_node_names) for level in levels]
    if len(branch_inputs) != len(manifest.strides) or not all(branch_inputs):
        return [openvino.Model([scores, boxes], [pixels])]
    features, branches = [], []
    for level, input_ports in zip(levels, branch_inputs, strict=True):
        # Channels-last is the convolutions' internal layout, so passing it needs no reorder.
        features.append(ops.transpose(input_ports[0].get_source_output(), [0, 2, 3, 1]).output(0))
        branch_parameter = ops.parameter(features[-1].get_shape(), np.float32)
        for input_port in input_ports:
            input_port.replace_source_output(ops.transpose(branch_parameter, [0, 3, 1, 2]).output(0))
        branches.append(openvino.Model([level], [branch_parameter]))
    return [
        openvino.Model([scores, *features], [pixels]),
        *branches,
        *takewhile(bool, map(_build_patch_model, branches)),
    ]


def _build_patch_model(branch: Any) -> Any:
    """Return `branch` reshaped to one patch, or None if its map is small or its receptive field exceeds the halo."""
    _, height, width, channels = branch.input().get_shape()
    nodes = [node for node in branch.get_ops() if _depends_on_input(node)]
    convolutions = [node for node in nodes if node.get_type_name() == "Convolution"]
    if (
        min(height, width) < PATCH_SIZE
        or height * width < 2 * PATCH_SIZE**2
        or not {node.get_type_name() for node in nodes} <= _LOCAL_OPS
        or sum(max(node.get_attributes()["pads_begin"]) for node in convolutions) > HALO_SIZE
    ):
        return None
    patch_model = branch.clone()
    try:
        patch_model.reshape([1, PATCH_SIZE, PATCH_SIZE, channels])
    except RuntimeError:  # the last Reshape has a constant target shape
        return None
    return patch_model


def _add_pixel_input(model: Any, manifest: Manifest) -> Any:
    """Connect the model's input to a new parameter of integer pixels, and return that parameter."""
    width, height = manifest.input_size
    pixels = ops.parameter([1, height, width, manifest.channels], np.uint8 if manifest.bit_depth == 8 else np.uint16)
    images = model.get_parameters()[0].output(0)
    values = ops.convert(ops.reshape(pixels, [1, height, -1, images.get_shape()[1]], False), np.float32)
    if manifest.precision == "int8" and manifest.bit_depth == 8:  # exact, and the first layer then reads uint8
        values = ops.fake_quantize(values, *map(np.float32, (0, 255, 0, 1)), 256)
    else:
        values = ops.multiply(values, np.float32(1 / manifest.full_scale))
    images.replace(ops.transpose(values, [0, 3, 1, 2]).output(0))
    return pixels


def _find_branch_inputs(level: Any, trunk_node_names: set[str]) -> list[Any]:
    """Return the ports through which a level's box layers read the trunk.

    Return [] unless they read exactly one feature map and contain more than one convolution.
    """
    input_ports, visited_names, convolution_count = [], set(), 0
    pending_nodes = [level.get_node()]
    while pending_nodes:
        node = pending_nodes.pop()
        if node.get_name() in visited_names:
            continue
        visited_names.add(node.get_name())
        convolution_count += node.get_type_name() == "Convolution"
        for input_port in node.inputs():
            source = input_port.get_source_output().get_node()
            if (
                source.get_name() in trunk_node_names
                and len(input_port.get_partial_shape()) == 4
                and _depends_on_input(source)
            ):
                input_ports.append(input_port)
            else:
                pending_nodes.append(source)
    sources = {input_port.get_source_output().get_node().get_name() for input_port in input_ports}
    return input_ports if len(sources) == 1 and convolution_count > 1 else []


def _depends_on_input(node: Any) -> bool:
    """Return whether `node` depends on the input's values. Weights and shapes do not."""
    while node.get_input_size() and node.get_type_name() != "ShapeOf":
        node = node.input_value(0).get_node()
    return node.get_type_name() == "Parameter"
