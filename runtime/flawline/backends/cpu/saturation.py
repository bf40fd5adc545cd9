"""INT8 graph transforms for x86 CPUs without VNNI. Each returns a new model.

There, a convolution adds the products of input channels 2k and 2k + 1 in a saturating 16-bit integer (`vpmaddubsw`).
Activations reach 255, so the result is exact only if the two weights sum to at most 128 in magnitude.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from flawline.bundles import onnx_graph

MAX_PAIR_SUM = np.iinfo(np.int16).max // np.iinfo(np.uint8).max


@dataclass
class _QuantizedWeights:
    convolutions: list[NodeProto]  # more than one if they share the weights
    weight_tensor: TensorProto
    scale_tensor: TensorProto
    scales: np.ndarray  # (filters, 1, 1, 1), or (1, 1, 1, 1) if the filters share a scale
    levels: np.ndarray  # weights / scales, not rounded


def requantize_weights(model: ModelProto) -> ModelProto:
    """Increase each filter's scale just enough that no pair of weights exceeds `MAX_PAIR_SUM`. Speed is unchanged."""
    model = onnx_graph.copy_onnx_model(model)
    for layer in _find_saturating_weights(model):
        pair_sums = _compute_pair_sums(layer.levels).reshape(len(layer.scales), -1).max(1)
        # Rounding adds less than 2 to a pair's sum.
        factors = np.maximum(pair_sums / (MAX_PAIR_SUM - 1), 1).reshape(layer.scales.shape)
        scales = layer.scales * factors
        _set_values(layer.weight_tensor, _round_preserving_sums(layer.levels / factors) * scales)
        _set_values(layer.scale_tensor, scales)
    return model


def split_weights(model: ModelProto) -> ModelProto:
    """Duplicate each saturating convolution's input channels, and assign each copy half of every integer weight.

    The integer sums are those of a CPU with VNNI, for twice the multiplications. Grouped convolutions are unchanged.
    """
    model = onnx_graph.copy_onnx_model(model)
    for layer in _find_saturating_weights(model):
        if any(item.name == "group" and item.i > 1 for node in layer.convolutions for item in node.attribute):
            continue
        halves = layer.levels.round().clip(-128, 127) / 2
        weights = np.concatenate([np.floor(halves), np.ceil(halves)], axis=1) * layer.scales
        layer.weight_tensor.CopyFrom(numpy_helper.from_array(weights, layer.weight_tensor.name))
        for node in layer.convolutions:
            duplicated = f"{node.output[0]}/duplicated_input"
            model.graph.node.append(helper.make_node("Concat", node.input[:1] * 2, [duplicated], axis=1))
            node.input[0] = duplicated
    onnx_graph.remove_unused_nodes(model)
    return model


def _find_saturating_weights(model: ModelProto) -> Iterator[_QuantizedWeights]:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = defaultdict(list)
    for node in model.graph.node:
        if node.op_type == "Conv":
            convolutions[onnx_graph.get_weight_name(model, node)].append(node)
    for node in [node for node in model.graph.node if node.op_type == "QuantizeLinear"]:
        if node.input[0] not in convolutions or node.input[0] not in tensors:
            continue
        weight_tensor, scale_tensor = (tensors[name] for name in node.input[:2])
        weights = numpy_helper.to_array(weight_tensor)
        scales = numpy_helper.to_array(scale_tensor).reshape(-1, *[1] * (weights.ndim - 1))
        levels = weights / scales
        if _compute_pair_sums(levels.round()).max(initial=0) > MAX_PAIR_SUM:
            yield _QuantizedWeights(convolutions[node.input[0]], weight_tensor, scale_tensor, scales, levels)


def _compute_pair_sums(levels: np.ndarray) -> np.ndarray:
    """Return the magnitude of the sum over input channels 2k and 2k + 1."""
    return np.abs(levels[:, :-1:2] + levels[:, 1::2])


def _round_preserving_sums(levels: np.ndarray) -> np.ndarray:
    """Round each value up or down so that a filter's rounding errors sum to at most 0.5 in magnitude.

    Activations have a positive mean, which turns that sum into a bias. Removing it offsets the larger scale's error.
    """
    filters = levels.reshape(len(levels), -1)
    floors = np.floor(filters)
    fractions = filters - floors
    ranks = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1)
    return (floors + (ranks < fractions.sum(1, keepdims=True).round())).reshape(levels.shape)


def _set_values(tensor: TensorProto, values: np.ndarray) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values.reshape(tuple(tensor.dims)), tensor.name))
