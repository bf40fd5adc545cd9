"""Engine parity checks, selection and inference with the real plugins, on the emulated device and on a GPU."""

import logging

import numpy as np
import pytest

pytest.importorskip("cupy")

from flawline import Detector
from flawline.backends.cuda.devices import get_gpu_unavailable_reason
from flawline.backends.tensorrt.library import find_tensorrt_package
from flawline.bundles.bundle import Bundle
from flawline.errors import BackendError, ModelError, ParityError
from flawline_export.tensorrt import lowering
from flawline_export.tensorrt.engines import BuildSettings, PluginMode, build_engines
from flawline_kernels.ops import ham
from support.emulation.device import EmulatedDevice
from support.emulation.tensorrt import EmulatedTensorRT


@pytest.fixture
def emulated_tensorrt(rtx, monkeypatch):
    with EmulatedDevice().patch_cuda_bindings() as device:
        yield EmulatedTensorRT(rtx, device, monkeypatch)


@pytest.fixture
def real_gpu():
    if get_gpu_unavailable_reason() or not find_tensorrt_package():
        pytest.skip("there is no CUDA device with TensorRT")


@pytest.fixture(params=["emulated_tensorrt", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)


def test_both_engines_pass_the_parity_check_and_one_is_selected(gpu, ahf_bundle, cli, tmp_path, caplog):
    summary = cli.get_json("build", ahf_bundle, "--fp16", "--out", tmp_path / "out")
    assert [(engine["plugin_layers"], engine["verified"]) for engine in summary["engines"]] == [(8, True), (0, True)]
    with caplog.at_level(logging.WARNING), Detector(tmp_path / "out", "cuda") as detector:
        assert f"using {detector.backend}" in caplog.text


@pytest.mark.parametrize("settings", [BuildSettings("fp16", batch=2), BuildSettings("fp32")], ids=["fp16", "fp32"])
def test_engine_detections_match_the_cpu(gpu, settings, trained_bundle, part_frames, tmp_path):
    bundle = build_engines(trained_bundle, tmp_path / "out", settings)
    with Detector(bundle, "cuda") as gpu_detector, Detector(bundle, "cpu") as cpu_detector:
        for actual, expected in zip(gpu_detector.batch(part_frames), cpu_detector.batch(part_frames), strict=True):
            assert (actual.verdict, sorted(actual.class_ids)) == (expected.verdict, sorted(expected.class_ids))
            np.testing.assert_allclose(np.sort(actual.boxes, 0), np.sort(expected.boxes, 0), atol=2)


def test_int8_engine_passes_the_parity_check(gpu, int8_bundle, tmp_path):
    (engine,) = build_engines(int8_bundle, tmp_path / "out").engines
    assert engine.precision == "int8" and engine.parity.logit > 0.02  # FP16's error is smaller


def test_plugin_engine_that_fails_the_parity_check_is_skipped(
    emulated_tensorrt, ahf_bundle, tmp_path, monkeypatch, caplog
):
    pack_adconv = lowering.pack_adconv
    monkeypatch.setattr(
        lowering, "pack_adconv", lambda dilated, *other_weights: pack_adconv(dilated.swapaxes(2, 3), *other_weights)
    )
    assert [engine.plugin_layers for engine in build_engines(ahf_bundle, tmp_path / "auto").engines] == [0]
    assert "the engine with plugins was skipped" in caplog.text
    with pytest.raises(ParityError, match="8 plugin layers fails the parity check"):
        build_engines(ahf_bundle, tmp_path / "all", BuildSettings(plugins=PluginMode.ALL))
    assert not (tmp_path / "all").exists()


def test_plugin_exception_message_is_propagated(emulated_tensorrt, ahf_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(ham, "check_aligned", lambda *arguments: 1 / 0)
    with pytest.raises(BackendError, match="division by zero"):
        build_engines(ahf_bundle, tmp_path / "out", BuildSettings(plugins=PluginMode.ALL))


def test_compiled_kernels_are_cached_for_the_next_start(emulated_tensorrt, trained_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "cache"))
    bundle = build_engines(trained_bundle, tmp_path / "out")
    assert emulated_tensorrt.caches == []
    Detector(bundle, "cuda").close()
    assert emulated_tensorrt.caches == [b"compiled"]


@pytest.mark.parametrize(
    ("overrides", "plan", "message"),
    [
        ({"version": "1.0"}, None, "was built by tensorrt_rtx 1.0"),
        ({"package": "tensorrt"}, None, "was built by tensorrt "),
        ({"gpus": ["sm_120"]}, b"other", "was built for sm_120, and the Emulated device is sm_86"),
        ({"batch": 4}, b"other", "doesn't load on this machine .Serialization.*--batch 4"),
    ],
)
def test_engine_load_error_includes_the_rebuild_command(
    emulated_tensorrt, trained_bundle, tmp_path, overrides, plan, message
):
    bundle = Bundle.open_directory(trained_bundle).copy_to_directory(tmp_path / "my bundle")
    (record,) = (bundle := build_engines(bundle.path)).engines
    bundle = bundle.save_engines(
        [(record.model_copy(update=overrides), plan or bundle.read_verified_file(record.file))]
    )
    with pytest.raises(ModelError, match=message) as exception_info:
        Detector(bundle, "cuda")
    assert f"flawline build '{bundle.path}' --fp16" in str(exception_info.value)
