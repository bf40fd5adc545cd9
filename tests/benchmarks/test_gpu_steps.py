"""The `make gpu-check` steps that need optional packages, and the failure paths of the checks. Some run on a GPU."""

import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch

pytest.importorskip("cupy")

from flawline.backends.cuda import preprocessing
from flawline.backends.cuda.devices import get_gpu_unavailable_reason
from flawline.errors import ModelError
from flawline.loading import open_model
from flawline_bench.baselines import torch_layers
from flawline_bench.baselines.loops import TorchLoop
from flawline_bench.baselines.torch_engine import TorchEngine
from flawline_bench.gpu import input_checks, steps
from flawline_bench.gpu.comparison import compare_runners, open_detector
from flawline_bench.gpu.engines import benchmark_tensorrt, check_build
from flawline_bench.gpu.training import check_training
from flawline_bench.harness import backends
from flawline_bench.harness.seeded_models import create_seeded_model
from flawline_bench.suites import latency
from flawline_train.training.recipe import Recipe
from support.emulation.device import EmulatedDevice
from support.emulation.libraries import create_pycuda_stubs, patch_gpu_libraries


@pytest.fixture
def emulated_device(monkeypatch):
    with EmulatedDevice().patch_cuda_bindings() as device, patch_gpu_libraries(device):
        for name, module in create_pycuda_stubs(device).items():
            monkeypatch.setitem(sys.modules, name, module)
        yield device


@pytest.fixture
def real_gpu():
    if get_gpu_unavailable_reason() or not torch.cuda.is_available():
        pytest.skip("no CUDA device is available")


@pytest.fixture
def emulated_tensorrt(emulated_device, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    from flawline.backends.tensorrt.library import load_tensorrt
    from flawline_export.tensorrt import builder, engines
    from support.emulation.tensorrt import EmulatedTensorRT

    EmulatedTensorRT(load_tensorrt(), emulated_device, monkeypatch)
    monkeypatch.setattr(builder, "build_plan", engines.build_plan)  # the emulator patches only `engines`


@pytest.fixture(scope="module")
def ahf():
    return create_seeded_model("ahf", 64)


@pytest.fixture(scope="module")
def swift():
    return create_seeded_model("swift", 64)


@pytest.mark.gpu
def test_all_input_modes_on_a_gpu(real_gpu):
    result = input_checks.check_input_modes(160)
    assert result["passed"], result


@pytest.mark.gpu
def test_compiled_networks_on_a_gpu(real_gpu, ahf):
    result = steps.benchmark_torch_compile(ahf, 0)
    assert result["passed"], result


def test_input_mode_check_fails_on_an_incorrect_tile_offset(emulated_device, swift, monkeypatch):
    detector, _ = open_detector(swift, partial(TorchEngine, swift.network, swift.manifest), "tile")
    with detector:
        assert input_checks.check_input_mode(input_checks.detect_pycuda_arrays, detector, swift)["passed"]
        original_function = preprocessing.build_placement
        monkeypatch.setattr(preprocessing, "build_placement", lambda window: original_function(window)._replace(x=0))
        with pytest.raises(AssertionError):
            input_checks.check_input_mode(input_checks.INPUT_MODES["tiles"], detector, swift)


def test_only_runners_that_pass_the_parity_check_are_timed(emulated_device, ahf, monkeypatch):
    pack_weights, other_network = torch_layers.pack_adconv, create_seeded_model("yolov8n", 64).network
    monkeypatch.setattr(
        torch_layers, "pack_adconv", lambda dilated, *weights: pack_weights(dilated.swapaxes(2, 3), *weights)
    )
    load_engine = partial(TorchEngine, ahf.network, ahf.manifest)
    engine_loaders = {"incorrect": load_engine, "correct": partial(load_engine, use_kernels=False)}
    baseline_loaders = {"other network": partial(TorchLoop, other_network, ahf.manifest, use_compile=False)}
    result = compare_runners(ahf, engine_loaders, baseline_loaders, 0)
    incorrect, correct, baseline = result["contenders"].values()
    assert not result["passed"] and correct["host frame"]["fps"] > 0
    assert "parity check" in incorrect["error"] and "logit error" in baseline["error"]
    assert "host frame" not in incorrect | baseline


def test_custom_operators_infer_output_shape_and_layout(emulated_device, ahf):
    for layer, channels in (ahf.network.backbone.stage2[0], 16), (ahf.network.attention[0], 64):
        activations = torch.empty(2, channels, 9, 6, dtype=torch.float16, device="meta")
        output = torch_layers.KernelLayer(layer).to("meta")(activations)
        assert output.shape == layer(torch.zeros(activations.shape)).shape
        assert output.is_contiguous(memory_format=torch.channels_last)


def test_network_with_kernels_compiles_as_one_graph(ahf):
    network, operators = ahf.network.build_fused_copy(), []
    torch_layers.replace_with_kernels(network)

    def record_operators(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled_network = torch.compile(
        network.to("meta", torch.float16), backend=record_operators, fullgraph=True, dynamic=False
    )
    compiled_network(torch.empty(1, 3, 64, 64, dtype=torch.float16, device="meta"))
    assert sum(name.startswith("flawline.") for name in operators) == 8


def test_bundled_models_load_into_pytorch_and_pass_the_parity_check(emulated_device, trained_bundle, monkeypatch):
    monkeypatch.setattr(steps, "BUNDLED_MODELS_DIRECTORY", trained_bundle.parent)
    monkeypatch.setattr(steps, "list_bundled_model_names", lambda: [trained_bundle.name])
    result = steps.check_bundled_models()
    assert result["passed"] and result["models"][trained_bundle.name]["graph"], result


def test_tensorrt_step_times_both_engines_and_the_pycuda_loop(emulated_tensorrt, ahf):
    result = benchmark_tensorrt(ahf, 0)
    assert result["passed"], result
    assert list(result["contenders"]) == ["TensorRT, no plugins", "TensorRT, plugins", "PyCUDA loop"]
    assert "8 plugin layers" in result["contenders"]["TensorRT, plugins"]["backend"]


def test_build_step_builds_and_loads_an_engine(emulated_tensorrt, trained_bundle):
    result = check_build(trained_bundle, round_count=1)
    assert result["passed"] and result["chosen"].startswith("cuda:0"), result
    assert result["station"]["backend"] == result["chosen"]


def test_station_step_fails_on_an_incorrect_verdict(emulated_device, trained_bundle, monkeypatch):
    result = steps.check_torch_station(1, trained_bundle)
    assert result["passed"] and 0 < result["rejects"] < result["parts"], result
    monkeypatch.setattr("flawline.tasks.detection.rules.RuleEvaluator.__call__", lambda *arguments: "")
    assert "the verdict is pass (); expected reject" in steps.check_torch_station(1, trained_bundle)["error"]


@pytest.mark.parametrize(("learning_rate", "should_pass"), [(0.006, True), (1e-9, False)])
def test_training_step_requires_a_decreasing_loss(learning_rate, should_pass):
    result = check_training(Recipe(model="swift", size=128, epochs=6, learning_rate=learning_rate), 60)
    assert result.get("passed", True) is should_pass and result["images_per_second"] > 0, result


def test_bench_times_a_bundle_on_each_gpu_backend(emulated_tensorrt, trained_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(latency, "_FRAMES_PER_ROUND", 1)
    bundle = open_model(trained_bundle)
    frames = dict(zip(("defective", "good"), bundle.golden().frames[:2], strict=True))
    with ExitStack() as exit_stack:
        openers = backends.RunnerFactory(bundle, None, list(frames.values()), exit_stack).get_gpu_openers()
        with pytest.raises(ModelError, match="no engine with plugins"):  # swift has no plugin layers
            openers.pop(backends.TENSORRT_LABELS[True])()
        rows = latency.measure_latency({name: open_runner() for name, open_runner in openers.items()}, frames, 0, 0)
    assert [row["frames_with_boxes"] for row in rows.values()] == [1, 1, 1]
    assert ["stages_ms" in row for row in rows.values()] == [True, True, False]
