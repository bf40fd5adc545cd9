"""`flawline doctor` reports missing dependencies, and the backend that a model would use."""

import sys
from unittest import mock

import pytest
from cupy.cuda import nvrtc, runtime

from flawline.backends import diagnostics
from flawline.backends.tensorrt import library
from flawline.bundles.bundle import Bundle, EngineRecord
from flawline_kernels.errors import KernelError
from flawline_kernels.jit import launcher


@pytest.fixture
def stub_tensorrt(monkeypatch):
    monkeypatch.setattr(diagnostics, "load_tensorrt", lambda: "tensorrt 10.3")


def test_complete_installation_reports_the_cuda_backend(device, stub_tensorrt, cli):
    stdout = cli.get_stdout("doctor")
    assert "Emulated device (sm_86, 8 GiB)" in stdout and "tensorrt 10.3" in stdout
    report = cli.get_json("doctor")
    assert (report["backend"], report["advice"], len(report["gpus"])) == ("cuda", [], 2)
    assert all(report[key] for key in ("driver", "cuda", "nvrtc", "cupy"))


@pytest.mark.parametrize(("version", "advice"), [(0, "no NVIDIA driver"), (11080, "the driver supports CUDA 11")])
def test_reports_missing_or_outdated_driver(device, stub_tensorrt, cli, monkeypatch, version, advice):
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: version)
    report = cli.get_json("doctor")
    assert report["backend"] == "cpu" and advice in report["advice"][0]


def test_base_installation_lists_the_extras_to_install(cli, monkeypatch):
    for module_name in ("cupy", "tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr(diagnostics, "load_tensorrt", library.load_tensorrt.__wrapped__)
    stdout = cli.get_stdout("doctor")
    assert 'pip install ".[cu13]"' in stdout and '".[rtx]"' in stdout
    assert ["Backend", "cpu"] in [line.split() for line in stdout.splitlines()]


def test_reports_nvrtc_version_or_load_error(device, stub_tensorrt, cli, monkeypatch):
    monkeypatch.setattr(nvrtc, "getVersion", lambda: (12, 9))
    assert cli.get_json("doctor")["nvrtc"] == "12.9"
    monkeypatch.setattr(nvrtc, "getVersion", mock.Mock(side_effect=RuntimeError("CuPy failed to load libnvrtc.so.12")))
    assert "libnvrtc.so.12" in cli.get_json("doctor")["advice"][0]


def test_reports_kernel_compilation_error(device, stub_tensorrt, cli, monkeypatch):
    def raise_kernel_error(header, kernel):
        raise KernelError("NVRTC can't open cuda_fp16.h")

    monkeypatch.setattr(launcher, "load_kernel", raise_kernel_error)
    report = cli.get_json("doctor")
    assert report["backend"] == "cpu" and "cuda_fp16.h" in report["advice"][0]


def test_reports_missing_or_incompatible_engine(device, stub_tensorrt, cli, trained_bundle, tmp_path):
    report = cli.get_json("doctor", trained_bundle)
    assert report["backend"] == "cpu" and "flawline build" in report["advice"][0]
    pytest.importorskip("tensorrt_rtx")
    record = EngineRecord(package="tensorrt", version="8.0", precision="fp16")
    bundle = (
        Bundle.open_directory(trained_bundle).copy_to_directory(tmp_path / "bundle").save_engines([(record, b"plan")])
    )
    report = cli.get_json("doctor", bundle.path)
    assert report["backend"] == "none" and "was built by tensorrt 8.0" in report["advice"][0]


def test_missing_model_is_a_one_line_error(cli, tmp_path):
    assert str(tmp_path / "missing") in cli.get_error("doctor", tmp_path / "missing")
