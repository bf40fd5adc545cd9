"""Basler cameras, on pylon's camera emulator. No other transport is ever opened."""

import os
import time

import numpy as np
import pytest

from flawline.images import write_image
from flawline.line.sources import base, basler
from flawline.line.sources.basler import BaslerSettings
from support.line_helpers import (
    LONG_TIMEOUT_MS,
    TIMEOUT_SECONDS,
    get_cause_or_verdict,
    make_defective_frame,
    make_good_frame,
    wait_for_outcome,
    wait_until,
)

os.environ["PYLON_CAMEMU"] = "2"  # read when the transport is first created
SERIAL = "0815-0001"


@pytest.fixture
def emulator_features(tmp_path):
    """Camera features that make the emulator alternate between a defective and a good frame."""
    for index, frame in enumerate([make_defective_frame(), make_good_frame()]):
        write_image(tmp_path / f"{index}.png", frame)
    return {
        "Width": 64,
        "Height": 32,
        "TestImageSelector": "Off",
        "ImageFileMode": "On",
        "ImageFilename": str(tmp_path),
    }


@pytest.fixture
def station(station_factory):
    return station_factory(queue_size=1000, repeat_window=1)


@pytest.fixture
def source_factory(station, exit_stack, emulator_features, monkeypatch):
    monkeypatch.setattr(base, "RETRY_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(basler, "FRAME_TIMEOUT_SECONDS", TIMEOUT_SECONDS)

    def start_source(is_triggered=True, serial=SERIAL, trigger=None, **features):
        settings = BaslerSettings(
            transport="emulator",
            serial=serial,
            trigger=trigger,
            features=emulator_features | features,
            in_view_ms=LONG_TIMEOUT_MS / 4,
        )
        source = exit_stack.enter_context(settings.create_source(station, is_triggered))
        wait_until(lambda: station.alarms.messages().get("source") != "connecting")
        return source

    return start_source


def capture_part(source):
    source.request_frame(part := source.station.trigger())
    return part


@pytest.mark.parametrize("pixel_format", ["Mono8", "Mono12", "BGR8Packed", "RGB8Packed"])
def test_each_trigger_captures_the_next_frame(source_factory, pixel_format):
    source = source_factory(PixelFormat=pixel_format)
    inspections = [capture_part(source).wait(TIMEOUT_SECONDS) for _ in range(4)]
    assert [get_cause_or_verdict(inspection) for inspection in inspections] == ["reject", "pass"] * 2
    assert np.array_equal(inspections[0].result.boxes, [[0, 0, 8, 8]])


def test_free_running_camera_creates_one_part_per_frame(source_factory, verdict_queue):
    source_factory(is_triggered=False, AcquisitionFrameRate=10.0)
    inspections = [verdict_queue.pop_next() for _ in range(6)]
    assert [inspection.part_id for inspection in inspections] == [1, 2, 3, 4, 5, 6]
    assert [get_cause_or_verdict(inspection) for inspection in inspections] == ["reject", "pass"] * 3


def test_input_line_trigger_is_configured(source_factory, station):
    camera = source_factory(is_triggered=False, trigger="Line1").camera
    assert (camera.TriggerMode.Value, camera.TriggerSource.Value) == ("On", "Line1")
    assert station.ready


def test_part_out_of_view_is_not_captured(source_factory, station):
    source = source_factory()
    source.request_frame(part := station.trigger(trigger_time=time.monotonic() - station.settings.deadline / 3))
    assert wait_for_outcome(part) == "dropped"
    assert wait_for_outcome(capture_part(source)) == "reject"  # the first exposure


def test_torn_frame_is_a_fault(source_factory):
    source = source_factory()
    source.camera.ForceFailedBufferCount.Value = 1
    source.camera.ForceFailedBuffer.Execute()
    inspection = capture_part(source).wait(TIMEOUT_SECONDS)
    assert (get_cause_or_verdict(inspection), inspection.reason[:17]) == ("bad_frame", "the frame is torn")
    assert capture_part(source).wait(TIMEOUT_SECONDS).verdict != "fault"


def test_unrequested_frame_is_not_assigned_to_the_next_part(source_factory, station):
    source = source_factory()
    assert wait_for_outcome(capture_part(source)) == "reject"
    source.camera.ExecuteSoftwareTrigger()
    wait_until(lambda: source.camera.NumReadyBuffers.Value)
    inspection = capture_part(source).wait(TIMEOUT_SECONDS)
    assert get_cause_or_verdict(inspection) == "no_frame"
    assert "without a trigger" in inspection.reason


def test_block_id_jump_is_a_fault(station, verdict_queue):
    source = BaslerSettings(transport="emulator").create_source(station, is_triggered=False)
    source._fault_lost_frames(1)
    with pytest.raises(base.SourceLostError, match="jumped"):
        source._fault_lost_frames(5000)
    assert get_cause_or_verdict(verdict_queue.pop_next()) == "dropped"


def test_disconnected_camera_faults_parts_and_reconnects_with_its_settings(source_factory, station, monkeypatch):
    source = source_factory()
    assert [wait_for_outcome(capture_part(source)) for _ in range(2)] == ["reject", "pass"]
    with monkeypatch.context() as patch:
        patch.setattr(source._transport, "EnumerateDevices", list)
        source.camera.Close()
        wait_until(lambda: "was not found" in station.alarms.messages().get("source", ""))
        assert not station.ready
        assert wait_for_outcome(capture_part(source)) == "no_frame"
    wait_until(lambda: station.ready)
    assert [wait_for_outcome(capture_part(source)) for _ in range(2)] == ["reject", "pass"]
    assert source.camera.GetDeviceInfo().GetSerialNumber() == SERIAL


@pytest.mark.parametrize(
    ("block_ids", "lost_count"),
    [([0, 1, 2], 0), ([7, 10], 2), ([65535, 1], 0), ([65534, 2], 2), ([5, 2**64 - 1, 7], 0)],
)
def test_skipped_block_ids_are_faults(station, verdict_queue, block_ids, lost_count):
    source = BaslerSettings(transport="emulator").create_source(station, is_triggered=False)
    for block_id in block_ids:
        source._fault_lost_frames(block_id)
    station.close()
    assert [get_cause_or_verdict(inspection) for inspection in verdict_queue.pop_all()] == ["dropped"] * lost_count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"serial": None}, "set basler.serial to one of 0815-0000, 0815-0001"),
        ({"Exposure": 5}, "cannot set camera feature Exposure = 5"),
        ({"Width": 10**6}, "cannot set camera feature Width = 1000000"),
        ({"PixelFormat": "RGB16Packed"}, "set basler.features.PixelFormat to Mono8"),
    ],
)
def test_invalid_setting_stops_the_source_and_is_named(source_factory, settings, message):
    source = source_factory(**settings)
    assert source.finished.wait(TIMEOUT_SECONDS)
    assert message in str(source.error)
