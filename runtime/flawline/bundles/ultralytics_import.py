"""Import of Ultralytics ONNX detection models. Their decoding is removed, so that they output flawline's logits."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from flawline.bundles import onnx_graph
from flawline.common.imports import create_onnxruntime_session
from flawline.errors import ModelError
from flawline.imaging.geometry import MAX_INPUT_SIZE
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import apply_sigmoid, build_anchor_grid, decode_boxes

MAX_FILE_BYTES = 1 << 30

_DEFAULT_SCORE_THRESHOLD = 0.25  # the default `conf` of Ultralytics' `predict`
_EXPORT_HINT = "export a YOLOv8, 11 or 26 detection model with `yolo export model=best.pt format=onnx`"


def import_ultralytics_model(path: Path) -> tuple[ModelProto, Manifest]:
    """Return the FP32 graph with flawline's input and outputs, and its manifest.

    The file's own decoding is run once, and must match flawline's.
    """
    model = _load_onnx_file(path)
    classes, (height, width), channels = _read_metadata(path, model)
    head_names = _find_head_tensors(model)
    iou_threshold_names = [node.input[3] for node in model.graph.node if node.op_type == "NonMaxSuppression"]
    batch_size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    tensors = _evaluate_tensors(path, model, [*head_names, *iou_threshold_names], (batch_size, channels, height, width))

    levels: dict[int, list[str]] = {}  # maps a stride to its box tensor and class tensor, in order of use
    for name in head_names:
        levels.setdefault(height // tensors[name].shape[2], []).append(name)
    strides = sorted(levels)
    if not levels or any(len(pair) != 2 or tensors[pair[1]].shape[1] != len(classes) for pair in levels.values()):
        raise ModelError(
            f"the head is not a YOLO detection head for {len(classes)} classes", path=path, hint=_EXPORT_HINT
        )
    branches = list(zip(*(levels[stride] for stride in strides), strict=True))
    box_logits, class_logits = (
        np.concatenate([tensors[name][0].reshape(tensors[name].shape[1], -1).T for name in names]) for names in branches
    )
    output = tensors[model.graph.output[0].name][0]
    is_dense = output.shape == (4 + len(classes), len(class_logits))
    iou_threshold = _get_default_iou_threshold(model) if is_dense else 1
    manifest = Manifest(
        architecture="ultralytics",
        classes=classes,
        input_size=(width, height),
        channels=channels,  # type: ignore[arg-type]
        strides=tuple(strides),
        box_bins=max(1, box_logits.shape[1] // 4),
        thresholds=[_DEFAULT_SCORE_THRESHOLD] * len(classes),
        iou_threshold=round(tensors[iou_threshold_names[0]].item(), 3) if iou_threshold_names else iou_threshold,
    )
    if not _is_decoding_equivalent(output, is_dense, box_logits, class_logits, manifest):
        raise ModelError("the output does not match YOLO's decoding of the head's logits", path=path, hint=_EXPORT_HINT)
    _replace_decoding(model, branches, (box_logits.shape[1], len(classes)))
    return model, manifest


def _load_onnx_file(path: Path) -> ModelProto:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(
                f"exceeds the size limit of {MAX_FILE_BYTES >> 20} MiB", path=path, hint="use a smaller model"
            )
        model = onnx.load_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(str(error.strerror), path=path) from error
    except DecodeError as error:
        raise ModelError("truncated, or not an ONNX file", path=path, hint="copy or export it again") from error
    if not model.graph.node:
        raise ModelError("empty, or not an ONNX file", path=path, hint="copy or export it again")
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise ModelError("external weight files are not supported", path=path, hint=_EXPORT_HINT)
    if any(node.op_type in onnx_graph.QUANTIZER_OPS for node in model.graph.node):
        raise ModelError(
            "a quantized model has no FP32 reference", path=path, hint="export it without quantization, then use --int8"
        )
    return onnx_graph.convert_float_tensors(model, np.float32)


def _read_metadata(path: Path, model: ModelProto) -> tuple[list[str], tuple[int, int], int]:
    """Return the class names, the input's (height, width) and its channel count."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if (task := metadata.get("task", "detect")) != "detect":
        raise ModelError(f"the model's task is {task!r}, expected 'detect'", path=path, hint=_EXPORT_HINT)
    try:
        names = ast.literal_eval(metadata["names"])
        classes = [str(names[index]) for index in range(len(names))]
        (images,), _ = model.graph.input, model.graph.output[0]
        _, channels, *sizes = (dim.dim_value for dim in images.type.tensor_type.shape.dim)
        height, width = sizes if all(sizes) else ast.literal_eval(metadata["imgsz"])
        if not classes or channels not in (1, 3) or not 0 < min(height, width) <= max(height, width) <= MAX_INPUT_SIZE:
            raise ValueError
    except (LookupError, SyntaxError, TypeError, ValueError) as error:
        raise ModelError(
            "lacks the class names or the image input of an Ultralytics export",
            path=path,
            hint=f"specify a bundle, or {_EXPORT_HINT}",
        ) from error
    return classes, (height, width), channels


def _get_default_iou_threshold(model: ModelProto) -> float:
    """The default `iou` of `predict` in the Ultralytics version that exported `model`.

    A missing or unparsable version gets 0.7, the value that suppresses fewer detections.
    """
    version = next((entry.value for entry in model.metadata_props if entry.key == "version"), "")
    match = re.match(r"\s*v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    return 0.5 if match and tuple(map(int, match.groups("0"))) >= (8, 4, 208) else 0.7


def _find_head_tensors(model: ModelProto) -> list[str]:
    """Return the outputs of the last convolutions. DFL's, which averages a softmax and has no bias, is skipped."""
    decoding_model = ModelProto()
    decoding_model.graph.node.extend(model.graph.node)
    for node in decoding_model.graph.node:
        if node.op_type == "Shape" or (node.op_type == "Conv" and len(node.input) == 3):
            del node.input[:]
    nodes = onnx_graph.find_ancestor_nodes(decoding_model, [model.graph.output[0].name])
    return [node.output[0] for node in nodes if node.op_type == "Conv" and not node.input]


def _evaluate_tensors(
    path: Path, model: ModelProto, tensor_names: list[str], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Return the values of the output and of `tensor_names` for a random input of `shape`."""
    model = onnx_graph.copy_onnx_model(model)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensor_names))
    images = np.random.default_rng(0).random(shape, np.float32)
    try:
        results = create_onnxruntime_session(model.SerializeToString()).run(None, {model.graph.input[0].name: images})
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise ModelError(f"ONNX Runtime cannot run the model ({error})", path=path, hint=_EXPORT_HINT) from error
    return dict(zip((value.name for value in model.graph.output), results, strict=True))


def _is_decoding_equivalent(
    output: np.ndarray, is_dense: bool, box_logits: np.ndarray, class_logits: np.ndarray, manifest: Manifest
) -> bool:
    """A dense `output` has one column (center, size, scores) per anchor. Otherwise its rows are xyxy, score, class."""
    anchors = build_anchor_grid(manifest.input_size, manifest.strides)
    if box_logits.shape != (len(anchors), 4 * manifest.box_bins):
        return False
    boxes, scores = decode_boxes(box_logits, anchors, manifest.box_bins), apply_sigmoid(class_logits)
    if is_dense:
        centers, sizes = output[:2].T, output[2:4].T
        output_boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
        return np.allclose(output_boxes, boxes, rtol=1e-3, atol=0.1) and np.allclose(output[4:].T, scores, atol=1e-3)
    return output.shape[1:] == (6,) and all(
        (np.isclose(boxes, row[:4], rtol=1e-3, atol=0.1).all(1) & (abs(scores[:, int(row[5])] - row[4]) < 1e-3)).any()
        for row in output[:10]
        if row[4] > 0
    )


def _replace_decoding(model: ModelProto, branches: list[tuple[str, ...]], widths: tuple[int, int]) -> None:
    """Replace the decoding nodes with the outputs `box_logits` and `class_logits`, in place."""
    graph = model.graph
    for node in graph.node:
        node.input[:] = [onnx_graph.INPUT_NAME if name == graph.input[0].name else name for name in node.input]
    graph.input[0].name = onnx_graph.INPUT_NAME
    del graph.output[:]
    for output, names, width in zip(onnx_graph.OUTPUT_NAMES, branches, widths, strict=True):
        graph.initializer.append(numpy_helper.from_array(np.array([0, -1, width], np.int64), f"{output}/shape"))
        for name in names:
            graph.node.append(helper.make_node("Transpose", [name], [f"{name}/last"], perm=[0, 2, 3, 1]))
            graph.node.append(helper.make_node("Reshape", [f"{name}/last", f"{output}/shape"], [f"{name}/rows"]))
        graph.node.append(helper.make_node("Concat", [f"{name}/rows" for name in names], [output], axis=1))
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", "anchors", width]))
    onnx_graph.remove_unused_nodes(model)
    # A network without Reshape nodes of its own, such as YOLOv8, accepts any size regardless of its export size.
    if sum(node.op_type == "Reshape" for node in graph.node) == sum(map(len, branches)):
        for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
            graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
