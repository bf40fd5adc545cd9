"""Ultralytics' `predict` over an FP16 TensorRT engine."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from flawline.backends.tensorrt.library import load_tensorrt
from flawline.bundles import onnx_graph
from flawline_bench.baselines.ultralytics.offline import prepare_offline_environment
from flawline_bench.baselines.ultralytics.runner import UltralyticsRunner
from flawline_bench.harness.seeded_models import CLASS_COUNT
from flawline_export.tensorrt.builder import compile_graph, resolve_target_gpus


def load_tensorrt_runner(name: str, size: int, output_directory: Path) -> UltralyticsRunner:
    """Build an engine for an untrained network with `CLASS_COUNT` classes. It detects nothing, so NMS has no work."""
    os.environ.update(prepare_offline_environment())
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    checkpoint_path = output_directory / f"untrained-{name}.pt"
    model: Any = YOLO(f"{name}.yaml")
    model.model = DetectionModel(f"{name}.yaml", nc=CLASS_COUNT, verbose=False)
    model.save(checkpoint_path)
    if load_tensorrt().is_rtx:
        engine = _build_rtx_engine(YOLO(checkpoint_path).export(format="onnx", imgsz=size, device=0, simplify=False))
    else:
        engine = YOLO(checkpoint_path).export(format="engine", quantize=16, imgsz=size, device=0)
    predict = partial(YOLO(engine, task="detect").predict, imgsz=size, device=0, verbose=False)
    predict(np.zeros((size, size, 3), np.uint8))  # loads the engine
    return UltralyticsRunner(predict, "TensorRT")


def _build_rtx_engine(onnx_path: str) -> str:
    """Ultralytics has no TensorRT-RTX support, so build the engine here and alias that package as `tensorrt`."""
    model = onnx_graph.convert_float_tensors(onnx.load(onnx_path), np.float16)
    header = json.dumps({entry.key: entry.value for entry in model.metadata_props}).encode()
    path = Path(onnx_path).with_suffix(".engine")
    path.write_bytes(
        len(header).to_bytes(4, "little") + header + compile_graph(model, "fp16", resolve_target_gpus(())).content
    )
    sys.modules["tensorrt"] = alias = ModuleType("tensorrt")
    vars(alias).update(vars(load_tensorrt().api), __version__="11.0.0")  # the TensorRT release with the same API
    return str(path)
