"""The steps that need TensorRT. Each function imports its optional packages, so that `steps` loads without them."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from flawline import Detector
from flawline.backends.cuda.engine import Engine
from flawline.backends.tensorrt.library import load_tensorrt
from flawline.bundles.bundle import DEFAULT_MODEL, EngineRecord
from flawline_bench.gpu.comparison import compare_runners, create_pycuda_loaders
from flawline_bench.gpu.runner import StepResult
from flawline_bench.harness.seeded_models import BenchmarkModel

ULTRALYTICS_BASELINES = {"Ultralytics YOLOv8n": "yolov8n", "Ultralytics YOLO26n": "yolo26n"}


def benchmark_tensorrt(model: BenchmarkModel, seconds: float) -> StepResult:
    """Time engines with and without plugins, and the latter in the PyCUDA loop too."""
    engine_loaders = _create_engine_loaders(model)
    baseline_loaders = create_pycuda_loaders(model, engine_loaders["TensorRT, no plugins"])
    return compare_runners(model, engine_loaders, baseline_loaders, seconds)


def benchmark_ultralytics(model: BenchmarkModel, seconds: float) -> StepResult:
    """Time the engines against YOLOv8n and YOLO26n, as FP16 engines under Ultralytics' `predict`."""
    from flawline_bench.baselines.ultralytics.tensorrt import load_tensorrt_runner

    with tempfile.TemporaryDirectory() as directory:
        baseline_loaders = {
            label: partial(load_tensorrt_runner, name, model.manifest.input_size[0], Path(directory))
            for label, name in ULTRALYTICS_BASELINES.items()
        }
        return compare_runners(model, _create_engine_loaders(model), baseline_loaders, seconds)


def check_build(model: str | Path = DEFAULT_MODEL, round_count: int = 100) -> StepResult:
    """Follow a user's workflow: build engines for `model`, open it, which selects an engine, and run a station."""
    import onnx

    from flawline_bench.gpu.station import check_station
    from flawline_export.tensorrt.engines import build_engines
    from flawline_export.tensorrt.lowering import get_plugin_nodes

    with tempfile.TemporaryDirectory() as directory:
        bundle = build_engines(model, Path(directory, "bundle"))
        has_plugins = bool(get_plugin_nodes(onnx.load_from_string(bundle.read_verified_file())))
        with Detector(bundle.path, "cuda") as detector:
            frames = list(bundle.golden().frames)
            sequential_results = [detector(frame) for frame in frames]
            # The parity check runs one execution context at a time, so it would miss two that share memory.
            for actual, expected in zip(detector.stream(frames * 3), sequential_results * 3, strict=True):
                np.testing.assert_allclose(actual.scores, expected.scores, atol=2e-3)
                np.testing.assert_equal(actual.verdict, expected.verdict)
        station = check_station(bundle, round_count)
    verdicts = [str(result.verdict) for result in sequential_results]
    return {
        "passed": len(bundle.engines) == 1 + has_plugins and set(verdicts) == {"pass", "reject"} and station["passed"],
        "engines": [record.model_dump(mode="json") for record in bundle.engines],
        "chosen": detector.backend,
        "verdicts": verdicts,
        "station": station,
    }


def _create_engine_loaders(model: BenchmarkModel) -> dict[str, Callable[[], Engine]]:
    """Each loader builds its engine when called, so that one failed build does not stop the other."""
    from flawline.backends.tensorrt.engine import TensorRTEngine
    from flawline_export.graph.torch_export import export_onnx_graph
    from flawline_export.tensorrt.builder import build_plan, resolve_target_gpus
    from flawline_export.tensorrt.lowering import get_plugin_nodes

    tensorrt, gpus = load_tensorrt(), resolve_target_gpus(())
    onnx_model = export_onnx_graph(model.network, model.manifest.channels)

    def load_engine(use_plugins: bool) -> Engine:
        plan = build_plan(onnx_model, model.manifest.input_size, "fp16", use_plugins, 1, gpus)
        record = EngineRecord(
            package=tensorrt.package, version=tensorrt.version, precision="fp16", plugin_layers=plan.plugin_layers
        )
        return TensorRTEngine(plan.content, record)

    loaders: dict[str, Callable[[], Engine]] = {"TensorRT, no plugins": partial(load_engine, False)}
    return loaders | ({"TensorRT, plugins": partial(load_engine, True)} if get_plugin_nodes(onnx_model) else {})
