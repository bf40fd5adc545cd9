"""Bundles on disk, and resolving the MODEL argument to one."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from flawline import Detector
from flawline.bundles import bundle as bundle_module
from flawline.bundles.bundle import Bundle, EngineRecord
from flawline.errors import ConfigError, ModelError
from flawline.loading import open_model
from flawline.manifest import FORMAT_VERSION
from support.stub_model import build_stub_onnx, get_box_centres, make_plate_frame

ENGINE_RECORD = EngineRecord(package="tensorrt", version="10.3", precision="fp16")


def read_directory_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_manifest(bundle, **overrides):
    path = bundle.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def detects_speck(model):
    with Detector(model, "cpu") as detector:
        return get_box_centres(detector(make_plate_frame((12, 44)))) == [(12, 44)]


def test_a_copy_under_any_path_works_and_is_not_written_to(bundle, tmp_path, monkeypatch):
    copied_path = shutil.copytree(bundle.path, tmp_path / "검사" / "缺陷 ø 1")
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "검사" / "cache"))
    for model in (str(copied_path), copied_path / "manifest.json", copied_path / "model.onnx"):
        assert detects_speck(model)
    assert read_directory_tree(copied_path) == read_directory_tree(bundle.path)


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "golden/000.png", "golden/reference.npz"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5], ids=["missing", "empty", "truncated"])
def test_corrupt_file_is_reported_even_if_the_model_is_cached(bundle, name, kept_fraction):
    assert detects_speck(bundle.path)
    content = (bundle.path / name).read_bytes()
    (bundle.path / name).unlink()
    if kept_fraction is not None:
        (bundle.path / name).write_bytes(content[: int(len(content) * kept_fraction)])
    with pytest.raises(ModelError, match=f"{name}.*; "):
        Detector(bundle.path, "cpu")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1, "classes": {"new": "layout"}}, "upgrade flawline"),
        ({"format_version": "one"}, "the manifest is corrupt"),
        ({"thresholds": [0.5]}, "1 thresholds for 2 classes"),
        ({"thresholds": [0.5, 1]}, "thresholds.1"),
        ({"thresholds": [0.5, float("nan")]}, "thresholds.1"),
        ({"input_size": [128, 128]}, "were changed"),
        ({"input_size": [0, -64]}, "input_size"),
        ({"strides": [0]}, "strides"),
        ({"channels": 3}, "were changed"),
        ({"bit_depth": 12}, "were changed"),
        ({"box_bins": 16}, "16 bins"),
        ({"files": {"model.onnx": "", "../secret": ""}}, "outside the bundle"),
    ],
)
def test_invalid_manifest_error_states_the_reason(bundle, overrides, message):
    edit_manifest(bundle, **overrides)
    with pytest.raises(ModelError, match=message):
        Detector(bundle.path, "cpu")


def test_thresholds_saved_with_bom_and_crlf_take_effect(bundle):
    assert detects_speck(bundle.path)
    edit_manifest(bundle, thresholds=[0.95, 0.5])
    path = bundle.path / "manifest.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert not detects_speck(bundle.path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("best.pt", "yolo export"),
        ("model.onnx", "--golden"),
        ("part.png", "not a model"),
        ("lone.engine", "not a model"),
    ],
)
def test_unsupported_file_errors_include_a_hint(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"content")
    with pytest.raises((ModelError, ConfigError), match=message):
        open_model(tmp_path / name)
    with pytest.raises(ModelError, match="no such file"):
        open_model(tmp_path / "elsewhere" / name)


def test_checkpoint_detections_match_its_bundle(trained_checkpoint, trained_bundle):
    frame = open_model(trained_bundle).golden().frames[0]
    with Detector(trained_checkpoint, "cpu") as converted, Detector(trained_bundle, "cpu") as exported:
        assert converted(frame).boxes.tolist() == exported(frame).boxes.tolist() != []
    with pytest.raises(ConfigError, match="--out"):
        open_model(trained_checkpoint).save_engines([])


def test_corrupt_or_unwritable_cache_causes_recompilation(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path))
    assert detects_speck(bundle)
    (entry,) = tmp_path.glob("openvino/*")
    content = bytearray(entry.read_bytes())
    content[500] ^= 1
    entry.write_bytes(content)
    assert detects_speck(bundle)
    assert entry.read_bytes() != content
    monkeypatch.setenv("FLAWLINE_CACHE", str(entry / "under a file"))
    assert detects_speck(bundle)


def test_a_second_start_compiles_nothing(bundle, monkeypatch):
    assert detects_speck(bundle)
    monkeypatch.delattr("flawline.backends.cpu.model_builder.build_models")
    assert detects_speck(bundle)


def test_overwriting_a_bundle_preserves_user_files(bundle):
    (bundle.path / "rules.toml").write_text("# user rules")
    bundle.save_engines([(ENGINE_RECORD, b"plan")])
    written_bundle = Bundle.write_directory(
        bundle.path, build_stub_onnx(speck_gain=9), bundle.manifest, [make_plate_frame(), make_plate_frame((4, 4))]
    )
    assert set(read_directory_tree(bundle.path)) == set(
        map(Path, ["manifest.json", "rules.toml", *written_bundle.contents.files])
    )
    assert list(bundle.path.parent.iterdir()) == [bundle.path]
    with pytest.raises(ModelError, match="replaced by another process"):
        bundle.save_thresholds([0.1, 0.1])


def test_full_disk_preserves_the_existing_bundle(bundle, monkeypatch):
    original_files, write_atomically = read_directory_tree(bundle.path.parent), bundle_module.write_file_atomically

    def write_until_disk_full(path, content):
        if path.name == "manifest.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_atomically(path, content)

    monkeypatch.setattr(bundle_module, "write_file_atomically", write_until_disk_full)
    with pytest.raises(ModelError, match="No space left"):
        Bundle.write_directory(bundle.path, build_stub_onnx(speck_gain=9), bundle.manifest, [make_plate_frame()])
    assert read_directory_tree(bundle.path.parent) == original_files


def test_non_bundle_directory_is_never_replaced(bundle, tmp_path):
    (tmp_path / "notes.txt").write_text("user notes")
    with pytest.raises(ConfigError, match="not a bundle"):
        bundle.copy_to_directory(tmp_path)
    assert read_directory_tree(tmp_path) == {Path("notes.txt"): b"user notes"}


def test_build_and_calibration_do_not_overwrite_each_other(bundle):
    bundle.save_engines([(ENGINE_RECORD, b"old plan")])
    bundle.save_thresholds([0.3, 0.4], {"parts": 9})
    bundle.save_engines([(ENGINE_RECORD, b"new plan")])
    current = Bundle.open_directory(bundle.path)
    assert (current.manifest.thresholds, current.contents.calibration) == ([0.3, 0.4], {"parts": 9})
    assert [path.read_bytes() for path in bundle.path.glob("*.engine")] == [b"new plan"]
    assert current.read_verified_file(current.engines[0].file) == b"new plan"


def test_cpu_fallback_for_a_bundle_with_engines_logs_a_warning(bundle, caplog, monkeypatch):
    monkeypatch.setattr(
        "flawline.backends.cuda.devices.get_gpu_unavailable_reason", lambda index: "no NVIDIA driver was found"
    )
    Detector(bundle.save_engines([(ENGINE_RECORD, b"plan")])).close()
    assert "runs on the CPU: no NVIDIA driver" in caplog.text


def test_cache_is_written_if_openvino_export_model_returns_bytes(bundle, tmp_path, monkeypatch):
    from flawline.backends.cpu.model_builder import openvino

    export_model = openvino.CompiledModel.export_model
    monkeypatch.setattr(
        openvino.CompiledModel, "export_model", lambda *args: export_model(*args) if args[1:] else b"blob"
    )
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path))
    Detector(bundle, "cpu").close()
    assert list(tmp_path.glob("openvino/*"))
