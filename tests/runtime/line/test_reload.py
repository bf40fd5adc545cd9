"""Changing the model while the line runs."""

import dataclasses
import shutil
import threading

import pytest

from flawline import Rules
from flawline.bundles.bundle import Bundle
from flawline.errors import ConfigError, ModelError, ParityError
from flawline.line import Alarm, Station, StationError
from support.line_helpers import (
    LONG_TIMEOUT_MS,
    TIMEOUT_SECONDS,
    make_defective_frame,
    make_good_frame,
    wait_for_outcome,
    wait_until,
)


def test_reload_loses_no_part_and_attributes_each_verdict_to_its_model(station, speck_bundle, lenient_bundle):
    expected_verdicts = {
        Bundle.open_directory(speck_bundle).checksum: "reject",
        Bundle.open_directory(lenient_bundle).checksum: "pass",
    }
    inspections, stop_event = [], threading.Event()

    def push_frames():
        while not stop_event.wait(0.002):
            inspections.append(station.push(make_defective_frame(gray_level=210)).wait(TIMEOUT_SECONDS))

    push_thread = threading.Thread(target=push_frames)
    push_thread.start()
    try:
        for bundle in (lenient_bundle, speck_bundle, lenient_bundle):
            station.reload(bundle)
            wait_until(lambda: inspections and inspections[-1].model.checksum == station.model.checksum)
    finally:
        stop_event.set()
        push_thread.join()
    assert [inspection.part_id for inspection in inspections] == list(range(1, len(inspections) + 1))
    assert all(inspection.verdict == expected_verdicts[inspection.model.checksum] for inspection in inspections)
    assert {inspection.verdict for inspection in inspections} == {"pass", "reject"}


def test_queued_frames_are_inspected_by_the_previous_model(station_factory, backend_interceptor, lenient_bundle):
    station = station_factory()
    previous_checksum = station.model.checksum
    backend_interceptor.pause_results()
    parts = [station.push(make_defective_frame(gray_level=210)) for _ in range(5)]
    backend_interceptor.wait_for_blocked_frames(2)
    reload_thread = threading.Thread(target=station.reload, args=[lenient_bundle])
    reload_thread.start()
    wait_until(lambda: station.model.checksum != previous_checksum)
    parts.append(station.push(make_defective_frame(gray_level=210)))
    backend_interceptor.resume_results()
    reload_thread.join()
    assert [wait_for_outcome(part) for part in parts] == ["reject"] * 5 + ["pass"]


def test_corrupt_bundle_keeps_the_previous_model(station, lenient_bundle, tmp_path):
    corrupt_bundle = shutil.copytree(lenient_bundle, tmp_path / "corrupt")
    (corrupt_bundle / "model.onnx").write_bytes(b"")
    with pytest.raises(ModelError, match=r"model\.onnx"):
        station.reload(corrupt_bundle)
    assert "the previous model remains active" in station.alarms.messages()["reload"]
    assert station.ready
    assert wait_for_outcome(station.push(make_defective_frame(gray_level=210))) == "reject"
    station.reload(lenient_bundle)
    assert Alarm.RELOAD not in station.alarms


def test_model_without_golden_detections_raises(station, speck_bundle, tmp_path):
    insensitive_bundle = (
        Bundle.open_directory(speck_bundle)
        .copy_to_directory(tmp_path / "insensitive")
        .save_thresholds([0.99, 0.99])
        .path
    )
    for load_model in (Station, station.reload):
        with pytest.raises(ModelError, match="finds no defect in any golden frame"):
            load_model(insensitive_bundle)
    assert wait_for_outcome(station.push(make_defective_frame())) == "reject"


def test_tiled_model_is_checked_on_tiles(speck_bundle, tmp_path):
    untiled_bundle, frame = Bundle.open_directory(speck_bundle), make_good_frame((1024, 512))
    frame[2:6, 2:6] = 255  # undetectable in the downscaled full frame
    tiled_profile = untiled_bundle.manifest.training_frames.model_copy(update={"tiled": True})
    manifest = untiled_bundle.manifest.model_copy(update={"training_frames": tiled_profile})
    bundle = Bundle.write_directory(
        tmp_path / "tiled", untiled_bundle.read_verified_file(), manifest, [frame, make_good_frame()]
    )
    assert bundle.golden().class_logits.max() < 0
    with Station(bundle.path, device="cpu", deadline_ms=LONG_TIMEOUT_MS) as station:
        assert wait_for_outcome(station.push(frame)) == "reject"
    with pytest.raises(ModelError, match="finds no defect"):
        Station(bundle.save_thresholds([0.99, 0.99]).path, device="cpu")


def test_reloaded_model_must_pass_the_parity_check(station, backend_interceptor, lenient_bundle):
    identity_transform = backend_interceptor.transform_outputs
    backend_interceptor.transform_outputs = lambda outputs: [
        dataclasses.replace(output, finite=False) for output in outputs
    ]
    with pytest.raises(ParityError):
        station.reload(lenient_bundle)
    backend_interceptor.transform_outputs = identity_transform
    assert wait_for_outcome(station.push(make_defective_frame(gray_level=210))) == "reject"


def test_reload_accepts_only_detector_settings(station, speck_bundle):
    station.reload(speck_bundle, rules=Rules(classes={"speck": {"allowed": 1}}))
    station.reload(speck_bundle)
    assert wait_for_outcome(station.push(make_defective_frame())) == "pass"
    with pytest.raises(ConfigError, match="unknown key 'deadline_ms'"):
        station.reload(speck_bundle, deadline_ms=5)


def test_reload_leaks_no_threads(station, speck_bundle):
    initial_thread_count = threading.active_count()
    for _ in range(5):
        station.push(make_good_frame())
        station.reload(speck_bundle)
    assert threading.active_count() <= initial_thread_count


def test_reload_after_close_raises(station, speck_bundle):
    station.close()
    with pytest.raises(StationError, match="stopping"):
        station.reload(speck_bundle)
