"""A bundle with a small hand-written ONNX network, so that the runtime's tests need no training.

It detects a `speck` in each 8x8 cell whose maximum red or grey level exceeds 0.75, and a `blot` around each 16x16 cell
whose mean is below 0.05. A blot's box size increases with its cell's mean, so that tests can detect a stale box.
"""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from flawline.bundles.bundle import Bundle
from flawline.manifest import Manifest

_LEVEL_TEMPLATE = """
    scores_{n} = Conv (level_{n}, score_weight_{n}, score_bias_{n})
    hidden_{n} = Conv (level_{n}, box_gain_{n})
    active_{n} = Relu (hidden_{n})
    boxes_{n} = Conv (active_{n}, box_weight, box_bias)
    score_map_{n} = Transpose <perm = [0, 2, 3, 1]> (scores_{n})
    box_map_{n} = Transpose <perm = [0, 2, 3, 1]> (boxes_{n})
    score_rows_{n} = Reshape (score_map_{n}, score_shape)
    box_rows_{n} = Reshape (box_map_{n}, box_shape)"""

_GRAPH_TEMPLATE = """
    <ir_version: 8, opset_import: ["": 17]>
    stub (float[batch, {channels}, height, width] images)
        => (float[batch, anchors, 4] box_logits, float[batch, anchors, 2] class_logits) {{
        red = Conv (images, pick_red)
        level_0 = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (red)
        level_1 = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (red)
        {levels}
        box_logits = Concat <axis = 1> (box_rows_0, box_rows_1)
        class_logits = Concat <axis = 1> (score_rows_0, score_rows_1)
    }}"""


def build_stub_onnx(channels=1, speck_gain=8.0):
    levels = _LEVEL_TEMPLATE.format(n=0) + _LEVEL_TEMPLATE.format(n=1)
    model = onnx.parser.parse_model(_GRAPH_TEMPLATE.format(channels=channels, levels=levels))
    kernels = {
        "pick_red": np.eye(1, channels),
        "score_weight_0": [[speck_gain], [0]],
        "score_weight_1": [[0], [-40]],
        "box_gain_0": [[-1]],
        "box_gain_1": [[4]],
        "box_weight": np.ones((4, 1)),
    }
    weights = {name: np.float32(values)[..., None, None] for name, values in kernels.items()} | {
        "score_bias_0": np.float32([-0.75 * speck_gain, -9]),
        "score_bias_1": np.float32([-9, 2]),
        "box_bias": np.full(4, 0.5, np.float32),
        "score_shape": np.array([0, -1, 2]),
        "box_shape": np.array([0, -1, 4]),
    }
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())
    return model.SerializeToString()


def make_plate_frame(*specks, size=(64, 64), bits=8):
    """Return a grey frame with a mark, so that it isn't blank, and a 4x4 speck centred on each (x, y)."""
    frame = np.random.default_rng(0).integers(98, 103, size[::-1], np.uint8)
    frame[8:24, 24:40] = 40
    for x, y in specks:
        frame[y - 2 : y + 2, x - 2 : x + 2] = 255
    return frame if bits == 8 else np.rint(frame * ((2**bits - 1) / 255)).astype(np.uint16)


def get_box_centres(result):
    return sorted(map(tuple, ((result.boxes[:, :2] + result.boxes[:, 2:]) / 2).round().astype(int).tolist()))


def write_stub_bundle(path, channels=1, **overrides):
    settings = {"classes": ["speck", "blot"], "thresholds": [0.5, 0.5], "input_size": (64, 64)} | overrides
    manifest = Manifest(architecture="stub", channels=channels, strides=(8, 16), box_bins=1, **settings)
    golden_frames = [
        make_plate_frame(*specks, bits=manifest.bit_depth) for specks in ([(12, 44)], [], [(52, 4), (4, 60)])
    ]
    return Bundle.write_directory(path, build_stub_onnx(channels), manifest, golden_frames)


def map_boxes_to_input(letterbox, boxes):
    """The inverse of `Letterbox.map_boxes_to_frame`."""
    return (boxes * (letterbox.scale * 2) + (letterbox.left, letterbox.top) * 2).astype(np.float32)
