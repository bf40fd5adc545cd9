"""The steps of `make gpu-check`, in order: correctness checks precede benchmarks."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from flawline import Detector
from flawline.backends.diagnostics import collect_diagnostics
from flawline.bundles.bundle import BUNDLED_MODELS_DIRECTORY, DEFAULT_MODEL, Bundle, list_bundled_model_names
from flawline_bench.baselines.loops import TorchLoop
from flawline_bench.baselines.torch_engine import TorchEngine, read_network
from flawline_bench.gpu.comparison import compare_runners, create_pycuda_loaders, open_detector
from flawline_bench.gpu.engines import benchmark_tensorrt, benchmark_ultralytics, check_build
from flawline_bench.gpu.input_checks import check_input_modes
from flawline_bench.gpu.runner import Step, StepResult, capture_errors, combine_results, find_missing_modules
from flawline_bench.harness.seeded_models import BenchmarkModel, create_seeded_model
from flawline_bench.kernels.suite import benchmark_kernels, check_kernels, sweep_tilings
from flawline_kernels.ops.tilings import set_preferred_tilings

REPOSITORY_ROOT = Path(__file__).parents[3]
INPUT_SIZES = {"ahf": 1280, "fsnb": 640, "swift": 640}

_TENSORRT_MODULES = ("tensorrt|tensorrt_rtx", "onnx", "onnxscript", "onnxsim")
_BUILD_MODULES = ("tensorrt|tensorrt_rtx", "onnx", "onnxruntime", "xxhash")
_ULTRALYTICS_MODULES = ("ultralytics", *_TENSORRT_MODULES)
_TRAINING_MODULES = ("accelerate", "faster_coco_eval", "matplotlib", "rich", "safetensors", "scipy", "yaml")
_QUICK_INPUT_SIZE = 64
_MAX_OUTPUT_LINES = 30

StepFunction = Callable[[], StepResult]


@dataclass
class StepFactory:
    """A `quick` run is a smoke test: it uses tiny inputs, times each call once, and measures no target."""

    quick: bool
    best_tilings: list[str] = field(default_factory=list)  # selected by the sweep, for the steps after it

    def create_steps(self) -> list[Step]:
        sizes, pipeline_size = ((_QUICK_INPUT_SIZE,), _QUICK_INPUT_SIZE) if self.quick else ((640, 1280), 160)
        sanitizer_steps = [
            Step(tool, partial(_run_sanitizer, tool, min(pipeline_size, 96)), 30, required_program="compute-sanitizer")
            for tool in ("memcheck", "racecheck")
        ]
        tensorrt_steps = [
            Step(f"tensorrt-{name}", self._bind_model(benchmark_tensorrt, name), 30, _TENSORRT_MODULES)
            for name in INPUT_SIZES
        ]
        return [
            Step("machine", _describe_machine, 10),
            Step("kernels", partial(check_kernels, sizes), 35),
            Step("pipeline", partial(check_input_modes, pipeline_size), 20),
            Step("bundled-models", check_bundled_models, 10, ("onnx",)),
            Step("station", partial(check_torch_station, 1 if self.quick else 100), 10, ("onnx", "xxhash")),
            Step("tests", _run_kernel_tests, 45, ("pytest",)),
            Step("sweep", partial(sweep_tilings, sizes, self._get_duration(25)), 55),
            Step("race", partial(self._run_tuned, partial(benchmark_kernels, sizes, self._get_duration(15))), 30),
            *(Step(name, self._bind_model(benchmark_torch, name), 15) for name in INPUT_SIZES),
            Step("torch.compile", self._bind_model(benchmark_torch_compile, "ahf"), 110),
            Step("training", partial(_run_training_check, self.quick), 50, _TRAINING_MODULES),
            *sanitizer_steps,
            *tensorrt_steps,
            Step("tensorrt-build", check_build, 30, _BUILD_MODULES),
            Step("ultralytics", self._bind_model(benchmark_ultralytics, "ahf"), 40, _ULTRALYTICS_MODULES),
            Step("ultralytics-swift", self._bind_model(benchmark_ultralytics, "swift"), 40, _ULTRALYTICS_MODULES),
        ]

    def _get_duration(self, seconds: float) -> float:
        return 0 if self.quick else seconds

    def _run_tuned(self, function: StepFunction) -> StepResult:
        set_preferred_tilings(self.best_tilings)
        return function()

    def _bind_model(self, benchmark: Callable[[BenchmarkModel, float], StepResult], architecture: str) -> StepFunction:
        size, seconds = _QUICK_INPUT_SIZE if self.quick else INPUT_SIZES[architecture], self._get_duration(4)
        return partial(self._run_tuned, lambda: benchmark(create_seeded_model(architecture, size), seconds))


def _describe_machine() -> StepResult:
    report = collect_diagnostics()
    git_process = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    return {name: report[name] for name in ("gpus", "driver", "cuda", "nvrtc", "cupy", "tensorrt", "python")} | {
        "passed": bool(report["gpus"]),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "commit": git_process.stdout.strip() or None,
        "advice": report["advice"],
    }


def check_bundled_models() -> StepResult:
    """Run the parity check with trained weights and real frames."""

    def check_model(name: str) -> StepResult:
        detector, result = _open_torch_detector(Bundle.open_directory(BUNDLED_MODELS_DIRECTORY / name))
        detector.close()
        return result

    return combine_results(
        "models", {name: capture_errors(partial(check_model, name)) for name in list_bundled_model_names()}
    )


def check_torch_station(round_count: int, model_path: Path = BUNDLED_MODELS_DIRECTORY / DEFAULT_MODEL) -> StepResult:
    """Check the station over the torch executor. The `tensorrt-build` step repeats this over a TensorRT engine."""
    from flawline_bench.gpu.station import check_station

    return check_station(
        Bundle.open_directory(model_path), round_count, lambda bundle, **_: _open_torch_detector(bundle)[0]
    )


def _open_torch_detector(bundle: Bundle) -> tuple[Detector, StepResult]:
    model = BenchmarkModel(read_network(bundle), bundle.manifest, bundle.golden())
    return open_detector(model, partial(TorchEngine, model.network, model.manifest))


def _run_training_check(quick: bool) -> StepResult:
    from flawline_bench.gpu.training import check_training
    from flawline_train.training.recipe import Recipe

    if quick:
        return check_training(Recipe(model="swift", size=128, epochs=6), 60)
    return check_training(Recipe(model="ahf", size=640, epochs=10), 300)


def benchmark_torch(model: BenchmarkModel, seconds: float) -> StepResult:
    load_engine = partial(TorchEngine, model.network, model.manifest)
    engine_loaders = {"PyTorch": partial(load_engine, use_kernels=False)}
    if model.manifest.architecture == "ahf":
        engine_loaders["PyTorch, kernels"] = load_engine
    baseline_loaders = create_pycuda_loaders(model, engine_loaders["PyTorch"])
    return compare_runners(model, engine_loaders, baseline_loaders, seconds)


def benchmark_torch_compile(model: BenchmarkModel, seconds: float) -> StepResult:
    load_engine = partial(TorchEngine, model.network, model.manifest)
    engine_loaders = {
        "PyTorch, kernels": load_engine,
        "compiled PyTorch, kernels": partial(load_engine, use_compile=True),
    }
    baseline_loaders = {"torch.compile": partial(TorchLoop, model.network, model.manifest)}
    return compare_runners(model, engine_loaders, baseline_loaders, seconds)


def _run_kernel_tests() -> StepResult:
    """Run the tests of odd sizes, borders, every camera format, and the C++ launchers."""
    xdist_options = [] if find_missing_modules(["xdist"]) else ["-n4"]
    options = ["-q", "--tb=line", "--continue-on-collection-errors", *xdist_options]
    result = _run_command(sys.executable, "-m", "pytest", *options, "-m", "gpu", "tests/kernels")
    return result | {"passed": result["passed"] and " passed" in result["output"][-1]}  # fails if all were skipped


def _run_sanitizer(tool: str, size: int) -> StepResult:
    """Check only flawline's kernels. API errors are ignored, because libraries probe CUDA with failing calls."""
    options = ["--tool", tool, "--kernel-name", "kns=flawline", "--report-api-errors", "no", "--error-exitcode", "1"]
    return _run_command("compute-sanitizer", *options, sys.executable, "-m", "flawline_bench.gpu.sanitized", str(size))


def _run_command(*command: str) -> StepResult:
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        print(process.stdout)
    return {"passed": not process.returncode, "output": process.stdout.splitlines()[-_MAX_OUTPUT_LINES:]}
