"""Compares engines and baselines on one network, from frame to verdict. Each is checked for parity before timing."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch

from flawline import Detector
from flawline.backends.cuda.backend import GpuBackend
from flawline.backends.cuda.engine import Engine
from flawline.imaging.windows import Fit
from flawline.inference.parity import check_parity
from flawline_bench.baselines.loops import Loop, PyCudaLoop
from flawline_bench.gpu.runner import StepResult, capture_errors, combine_results, find_missing_modules
from flawline_bench.harness.runners import DetectorRunner, Runner
from flawline_bench.harness.seeded_models import BenchmarkModel
from flawline_bench.harness.timing import create_schedule
from flawline_bench.harness.workloads import Workload, time_single_frames, time_streams

HOST_FRAME = "host frame"  # the input mode that every runner supports


def open_detector(
    model: BenchmarkModel, load_engine: Callable[[], Engine], fit: Fit | None = None
) -> tuple[Detector, StepResult]:
    """Return a detector that has passed the parity check, and the check's result."""
    with ExitStack() as exit_stack:
        backend = exit_stack.enter_context(closing(GpuBackend(load_engine, model.manifest)))
        parity = check_parity(backend, model.golden, model.manifest)
        exit_stack.pop_all()
    result = {"backend": backend.name, "graph": backend.has_cuda_graphs, "parity": parity.model_dump()}
    return Detector.from_backend(backend, model.manifest, fit=fit), result


def copy_to_pinned_buffer(detector: Detector, frame: np.ndarray) -> np.ndarray:
    buffer = detector.lend(frame.shape)
    buffer[:] = frame
    return buffer


def create_pycuda_loaders(model: BenchmarkModel, load_engine: Callable[[], Engine]) -> dict[str, Callable[[], Runner]]:
    """Return the PyCUDA loop as `baseline_loaders`, or no loader if PyCUDA is not installed."""
    return {} if find_missing_modules(["pycuda"]) else {"PyCUDA loop": partial(PyCudaLoop, load_engine, model.manifest)}


def compare_runners(
    model: BenchmarkModel,
    engine_loaders: Mapping[str, Callable[[], Engine]],
    baseline_loaders: Mapping[str, Callable[[], Runner]],
    seconds: float,
) -> StepResult:
    """Time the engines in each input mode, and the baselines on host frames. If `seconds` is 0, each runs once."""
    frames, stream_length = model.golden.frames, 48 if seconds else 2
    single_workloads: dict[tuple[str, str], Workload] = {}
    stream_workloads: dict[tuple[str, str], Workload] = {}

    def add_engine(name: str) -> StepResult:
        detector, result = open_detector(model, engine_loaders[name])
        runner = exit_stack.enter_context(closing(DetectorRunner(detector)))
        inputs_by_mode: dict[str, list[Any]] = {
            HOST_FRAME: frames,
            "lent frame": [copy_to_pinned_buffer(detector, frame) for frame in frames],
            "GPU array": [torch.from_numpy(frame).cuda() for frame in frames],
        }
        for mode, inputs in inputs_by_mode.items():
            single_workloads[name, mode] = Workload(runner, inputs)
            stream_workloads[name, f"{mode}s, streamed"] = Workload(runner, inputs * (stream_length // len(inputs)))
        return result | {"ours": True}

    def add_baseline(name: str) -> StepResult:
        runner = exit_stack.enter_context(closing(baseline_loaders[name]()))
        result = {"parity": {"logit": runner.check_parity(model.golden)}} if isinstance(runner, Loop) else {}
        single_workloads[name, HOST_FRAME] = Workload(runner, frames)
        return result | {"ours": False}

    with ExitStack() as exit_stack:
        results = {name: capture_errors(partial(add_engine, name)) for name in engine_loaders}
        results |= {name: capture_errors(partial(add_baseline, name)) for name in baseline_loaders}
        schedule = create_schedule(seconds / 2)
        for (name, mode), summary in time_single_frames(single_workloads, schedule).items():
            results[name][mode] = summary["frame"]
        for (name, mode), summary in time_streams(stream_workloads, schedule).items():
            results[name][mode] = summary
    return {"frame": [*model.manifest.input_size, model.manifest.channels], **combine_results("contenders", results)}
