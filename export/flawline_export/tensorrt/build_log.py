"""Parses the layer list from the verbose build log of TensorRT-RTX 1.7.

The engine inspector requires a GPU, so the log is the only source. Its format is undocumented: if a later version
changes it, `parse_layers` returns [], and the build omits the precision check and the kernel count.
"""

import re
from dataclasses import dataclass

from flawline.backends.tensorrt.library import TensorRTLog

_LAYER_PATTERN = re.compile(r"Name: (.*?), LayerType: (\w+), Inputs: (.*?), Outputs: (.*?), TacticName: ")
_TENSOR_PATTERN = re.compile(r"Name: (.*?), Dimensions: .*?Datatype: (\w+)")

PLUGIN_TYPE = "custom_layer"
CONVOLUTION_TYPES = ("correlation", "runtime_fusion")
STREAM_EVENT_TYPES = ("signal", "wait")  # listed as layers, but launch no kernel
DTYPE_NAMES = {"fp32": "Float", "fp16": "Half", "int8": "Int8"}


@dataclass(frozen=True)
class EngineLayer:
    """A layer of a built engine. `inputs` and `outputs` map tensor names to element types."""

    name: str
    layer_type: str
    inputs: dict[str, str]
    outputs: dict[str, str]


def parse_layers(log: TensorRTLog) -> list[EngineLayer]:
    return [
        EngineLayer(name, layer_type, _parse_tensors(inputs), _parse_tensors(outputs))
        for line in log.lines
        for name, layer_type, inputs, outputs in _LAYER_PATTERN.findall(line)
    ]


def _parse_tensors(text: str) -> dict[str, str]:
    return dict(_TENSOR_PATTERN.findall(text.partition("Constants: ")[0]))
