"""The kernels' rooflines, and smoke tests of the check, sweep and cuDNN benchmark on the emulated device."""

import json
import shutil
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("cupy")

from flawline_bench.kernels import __main__ as kernels_cli
from flawline_bench.kernels import suite
from flawline_bench.kernels.bench import LayerBenchmark
from flawline_bench.kernels.layers import ReferenceLayer, get_ahf_layer_shapes
from flawline_bench.kernels.roofline import KernelCost, PeakRates, compute_layer_cost
from flawline_kernels.contract import ADConvShape, HAMShape
from flawline_kernels.ops import tilings
from flawline_train.models import build_network, get_network_config
from flawline_train.models.attention import HAM
from flawline_train.models.downsample import ADConv
from support.emulation.device import EmulatedDevice

CURRENT, SECOND, THIRD = (tiling.text for tiling in tilings.get_candidate_tilings(64))


@pytest.fixture
def device(monkeypatch):
    """Limits the suite to one layer of each type, because the emulator compiles each tiling."""
    monkeypatch.setattr(
        suite, "get_ahf_layer_shapes", lambda size: [ADConvShape(1, 1, size, size, 16), HAMShape(1, 64, 4, 4)]
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with EmulatedDevice().patch_cuda_bindings() as device:
        yield device
    tilings.set_preferred_tilings([])


def create_results(*microseconds):
    pairs = zip((CURRENT, SECOND, THIRD), microseconds, strict=True)
    return {text: {"passed": bool(time_us), "us": time_us} for text, time_us in pairs}


def test_layer_shapes_match_the_network():
    network, actual_shapes = build_network(get_network_config("ahf"), 5, 3).build_fused_copy().to("meta"), []
    for module in network.modules():
        if isinstance(module, ADConv | HAM):
            module.register_forward_hook(
                lambda _, inputs, output: actual_shapes.append((inputs[0].shape, output.shape))
            )
    network(torch.empty(1, 3, 640, 640, device="meta"))
    assert actual_shapes == [(shape.input_shape, shape.output_shape) for shape in get_ahf_layer_shapes(640)[1:]]


@pytest.mark.parametrize("shape", [ADConvShape(2, 16, 9, 7, 32), HAMShape(2, 64, 5, 3)], ids=["ADConv", "HAM"])
def test_layer_cost_matches_pytorch_flop_counter(shape):
    layer, cost = ReferenceLayer(shape), compute_layer_cost(shape)
    with FlopCounterMode(display=False) as counter:
        output = layer.module(layer.activations)
    elementwise_flops = 5 * output.numel() if isinstance(shape, HAMShape) else 0  # PyTorch counts only convolutions
    assert cost.tensor_flops + cost.scalar_flops == counter.get_total_flops() + elementwise_flops
    assert cost.bytes == 2 * output.numel() + sum(values.nbytes for values in layer.pack_kernel_inputs())


def test_roofline_bound_is_set_by_the_slowest_unit():
    rates = PeakRates(1e6, 4e6, 2e6)
    times_us = [KernelCost(*counts).compute_min_microseconds(rates) for counts in [(3, 4, 2), (1, 20, 2), (1, 4, 14)]]
    assert times_us == pytest.approx([3, 5, 7])


def test_documented_roofline_tables_are_current(pytestconfig, capsys):
    assert kernels_cli.main(["floors"]) == 0
    assert capsys.readouterr().out in (pytestconfig.rootpath / "docs/kernels.md").read_text()


def test_reports_are_json_and_device_resources_are_freed(device):
    reports = [
        suite.sweep_tilings((32,), seconds=0),
        suite.benchmark_kernels((32,), seconds=0),
        suite.check_kernels((32,)),
    ]
    sweep, benchmark, check = json.loads(json.dumps(reports, allow_nan=False))
    assert [report["passed"] for report in reports] == [True] * 3, reports
    assert list(sweep["layers"][1]["tilings"]) == [CURRENT, SECOND, THIRD]
    assert [row["tiling"] for row in benchmark["layers"]] == sweep["winners"]
    assert benchmark["targets"] == {"ADConv 1-16 on 32x32": None, "HAM 64 on 4x4": None}  # cuDNN is unavailable
    assert all(row["error"] > 0 for row in check["layers"])
    assert not any(device.resource_counts.values())


def test_speedup_is_measured_against_the_cudnn_baseline(device, monkeypatch):
    """The baseline runs on the CPU, behind mocks with the signatures of torch's CUDA calls."""
    for name in "CUDAGraph", "graph", "stream":
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda stream_ptr: stream_ptr)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, device=None: tensor)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that monkeypatch restores it
    measure_times, times_us = LayerBenchmark.measure_microseconds, {"kernel": 2.0, "cudnn": 5.0}
    monkeypatch.setattr(
        LayerBenchmark,
        "measure_microseconds",
        lambda *arguments: {name: times_us[name] for name in measure_times(*arguments)},
    )
    report = suite.benchmark_kernels((32,), seconds=0)
    assert report["passed"], str(report)
    assert torch.cuda.CUDAGraph.return_value.replay.call_count == len(report["layers"])
    for row in report["layers"]:
        assert row["cudnn_error"] < report["tolerance"]
        assert row["speedup"] == row["cudnn_us"] / row["us"]
    assert list(report["targets"].values()) == [True, False]  # the target speedup is 2 for ADConv and 3 for HAM


def test_failure_affects_only_its_own_layer(device):
    device.injected_errors["memsetAsync"] = 1
    report = suite.check_kernels((32,))
    assert [report["passed"], *(row["passed"] for row in report["layers"])] == [False, False, True]
    assert "cudaErrorInvalidValue" in report["layers"][0]["failure"]


def test_tiling_that_writes_no_output_fails_and_is_not_selected(device, monkeypatch):
    launch_layer = ReferenceLayer.launch_layer_kernels
    monkeypatch.setattr(
        ReferenceLayer,
        "launch_layer_kernels",
        lambda *arguments: arguments[-1].text == SECOND or launch_layer(*arguments),
    )
    report = suite.sweep_tilings((32,), seconds=0)
    assert report["layers"][1]["tilings"][SECOND] == {"passed": False, "error": None, "us": None}
    assert not report["passed"]
    assert SECOND not in report["winners"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([create_results(10, 9.9, 12)], [CURRENT]),  # within the noise
        ([create_results(2, 1, 2), create_results(20, 25, 18)], [SECOND]),  # the small size counts as much as the large
        ([create_results(10, 1, 9), create_results(10, None, 9)], [THIRD]),  # incorrect on one layer
        ([create_results(None, None, None)], []),
    ],
)
def test_select_best_tilings(layers, expected):
    assert suite.select_best_tilings(layers) == expected


def test_adopt_changes_two_lines_of_the_table(tmp_path, monkeypatch):
    table_path, report_path = tmp_path / "tilings.inc", tmp_path / "report.json"
    monkeypatch.setattr(kernels_cli, "TILING_TABLE_PATH", shutil.copy(tilings.TILING_TABLE_PATH, table_path))
    for content, message in [
        ("{", "Expecting"),
        ("{}", 'no "winners"'),
        ('{"winners": ["HAM<64, 1, 1, 1>"]}', "no line"),
    ]:
        report_path.write_text(content)
        assert message in kernels_cli.main(["adopt", str(report_path)])
    report_path.write_text(json.dumps({"steps": [{"result": {"winners": [SECOND]}}]}))
    assert kernels_cli.main(["adopt", str(report_path)]) == 0
    expected = (
        tilings.TILING_TABLE_PATH.read_text()
        .replace(f"USE({CURRENT})", f"TRY({CURRENT})")
        .replace(f"TRY({SECOND})", f"USE({SECOND})")
    )
    assert table_path.read_text() == expected


@pytest.mark.gpu
def test_kernel_benchmark_on_a_real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device is available")
    report = suite.benchmark_kernels((64,), seconds=0)
    assert report["passed"], str(report)
    assert all(row["cudnn_error"] < 10 * report["tolerance"] for row in report["layers"])
