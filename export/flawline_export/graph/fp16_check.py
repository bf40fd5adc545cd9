"""Checks, without a GPU, that a network's activations fit in FP16."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, TensorProto, helper

from flawline.bundles import onnx_graph
from flawline.common.imports import create_onnxruntime_session
from flawline.errors import ParityError
from flawline.imaging.frames import convert_frame_to_tensor
from flawline.manifest import Manifest

_MULTIPLY_ACCUMULATE_OPS = ("Conv", "Gemm", "MatMul")
_FP16_MAX = float(np.finfo(np.float16).max)


def check_fp16_range(model: ModelProto, manifest: Manifest, frames: Sequence[np.ndarray]) -> None:
    """Run the FP32 graph on `frames`, and raise `ParityError` if a layer's peak magnitude overflows FP16."""
    probe_model = onnx_graph.convert_to_reference(model)
    layers = [node for node in probe_model.graph.node if node.op_type in _MULTIPLY_ACCUMULATE_OPS]
    del probe_model.graph.output[:]
    for layer in layers:
        name = layer.output[0]
        probe_model.graph.node.append(helper.make_node("Abs", [name], [f"{name}/magnitude"]))
        probe_model.graph.node.append(
            helper.make_node("ReduceMax", [f"{name}/magnitude"], [f"{name}/peak"], keepdims=0)
        )
        probe_model.graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, []))
    session = create_onnxruntime_session(probe_model.SerializeToString())
    for frame in frames:
        peaks = session.run(None, {onnx_graph.INPUT_NAME: convert_frame_to_tensor(frame, manifest)})
        for layer, peak in zip(layers, peaks, strict=True):
            if not peak <= _FP16_MAX:
                raise ParityError(
                    f"the layer with {layer.input[1]} outputs {peak:.3g} on a golden frame, above the FP16 maximum "
                    f"of {_FP16_MAX:.0f}, so the engine would miss defects",
                    hint="build with --fp32",
                )
