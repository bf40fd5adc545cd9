"""Records, stored images and replay."""

import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest

from flawline import Detector, RawFrame, read_image
from flawline.bundles.bundle import Bundle
from flawline.errors import ConfigError
from flawline.line import Alarm, Cause
from flawline.line.core.part import Outcome
from flawline.line.storage import recorder, writer
from flawline.line.storage.replay import replay_stored_images
from support.line_helpers import (
    TIMEOUT_SECONDS,
    make_defective_frame,
    make_good_frame,
    read_rows,
    wait_for_outcome,
    wait_until,
)


@pytest.fixture
def records_directory(tmp_path):
    return tmp_path / "검사" / "缺陷 ø 1?#%"


@pytest.fixture
def recording_station_factory(station_factory, records_directory):
    return lambda **settings: station_factory(records={"folder": records_directory, **settings})


@pytest.fixture(autouse=True)
def short_retry_interval(monkeypatch):
    monkeypatch.setattr(writer, "RETRY_INTERVAL_SECONDS", 0.02)


def test_each_part_has_a_row_and_each_reject_an_image(recording_station_factory, records_directory, speck_bundle):
    start_time, station, rejected_frame = (
        datetime.now(UTC).replace(microsecond=0),
        recording_station_factory(),
        make_defective_frame(),
    )
    name = "'); DROP TABLE parts; -- \udcff"
    station.push(make_good_frame(), 1)
    station.push(rejected_frame, 3, source=name)
    station.close()
    rows = read_rows(records_directory)
    assert [(row["part"], row["verdict"], row["cause"], row["reason"]) for row in rows] == [
        (1, "pass", None, ""),
        (2, "fault", "missed_trigger", "the trigger was missed"),
        (3, "reject", None, "1 speck"),
    ]
    assert {row["model_checksum"] for row in rows} == {Bundle.open_directory(speck_bundle).checksum}
    assert all(start_time <= datetime.fromisoformat(row["time"]) <= datetime.now(UTC) for row in rows)
    assert json.loads(rows[2]["detections"]) == [
        {"box": [0, 0, 8, 8], "score": pytest.approx(0.88, abs=0.01), "class": "speck"}
    ]
    assert rows[2]["source"] == "'); DROP TABLE parts; -- \\udcff"
    (image,) = (records_directory / "images").iterdir()
    assert [row["image"] for row in rows] == [None, None, image.name]
    assert np.array_equal(read_image(image), rejected_frame)


def test_pass_that_becomes_a_fault_stores_its_image(station_factory, records_directory):
    sink = mock.Mock(submit_outcome=lambda part, outcome: Outcome.from_fault(Cause.PLC_LINK, "no acknowledgement"))
    station = station_factory(records={"folder": records_directory, "images": ["fault"]}, sink=sink)
    station.push(frame := make_good_frame())
    station.close()
    (row,) = read_rows(records_directory)
    assert row["cause"] == "plc_link"
    assert np.array_equal(read_image(records_directory / "images" / row["image"]), frame)


def test_non_string_source_and_reason_are_recorded(recording_station_factory, records_directory):
    with recording_station_factory() as station:
        station.push(make_good_frame(), source=records_directory / "1.png")
        station.fault(TimeoutError("no answer"), source=2)
        station.push(make_good_frame())
    rows = [(row["source"], row["reason"]) for row in read_rows(records_directory)]
    assert rows == [(str(records_directory / "1.png"), ""), ("2", "no answer"), ("", "")]


def test_quota_evicts_only_the_oldest_images_across_restarts(recording_station_factory, records_directory):
    (records_directory / "images").mkdir(parents=True)
    unrelated_path = records_directory / "images" / "keep.png"
    unrelated_path.write_bytes(bytes(10_000))
    for first_id in (1, 11):
        with recording_station_factory(quota_mb=0.005) as station:
            for part_id in range(first_id, first_id + 10):
                station.push(make_defective_frame(), part_id).wait(TIMEOUT_SECONDS)
    stored_paths = sorted(set((records_directory / "images").iterdir()) - {unrelated_path})
    assert unrelated_path.exists()
    assert 2500 < sum(path.stat().st_size for path in stored_paths) <= 5000
    assert [path.name for path in stored_paths] == [
        row["image"] for row in read_rows(records_directory)[-len(stored_paths) :]
    ]
    assert len(read_rows(records_directory)) == 20


def test_image_larger_than_the_quota_sets_alarm(recording_station_factory):
    station = recording_station_factory(quota_mb=0.0001)
    station.push(make_defective_frame())
    assert "quota_mb" in wait_until(lambda: station.alarms.messages().get("images"))


def test_slow_disk_sets_alarms_and_delays_no_verdict(recording_station_factory, records_directory, monkeypatch):
    station, unblocked = recording_station_factory(), threading.Event()
    monkeypatch.setattr(writer, "SLOW_WRITE_SECONDS", 0.05)
    monkeypatch.setattr(os, "fsync", lambda _: unblocked.wait(TIMEOUT_SECONDS))
    with closing(sqlite3.connect(records_directory / "records.sqlite")) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        station.push(make_defective_frame())
        wait_until(lambda: Alarm.RECORDS in station.alarms and Alarm.IMAGES in station.alarms)
        assert [wait_for_outcome(station.push(make_defective_frame())) for _ in range(5)] == ["reject"] * 5
        assert station.ready
        assert not read_rows(records_directory)
    unblocked.set()
    wait_until(lambda: not station.alarms.messages())
    station.close()
    assert len(read_rows(records_directory)) == len(list((records_directory / "images").iterdir())) == 6


def test_record_queue_is_bounded_and_counts_losses(recording_station_factory, records_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(recorder, "MAX_QUEUED_RECORDS", 3)
    station = recording_station_factory()
    with monkeypatch.context() as patch:
        patch.setattr(recorder.database, "insert_rows", raise_disk_full)
        assert [wait_for_outcome(station.push(make_good_frame())) for _ in range(5)] == ["pass"] * 5
        wait_until(
            lambda: "No space left on device; 2 records were lost" in station.alarms.messages().get("records", "")
        )
    station.close()
    assert [row["part"] for row in read_rows(records_directory)] == [1, 2, 3]


def test_close_from_the_callback_loses_no_record(station_factory, records_directory, backend_interceptor):
    station = station_factory(lambda _: station.close(), records={"folder": records_directory})
    backend_interceptor.pause_results()
    parts = [station.push(make_good_frame()) for _ in range(4)]
    backend_interceptor.resume_results()
    assert [wait_for_outcome(part) for part in parts] == ["pass"] * 4
    station.close()
    assert len(read_rows(records_directory)) == 4


def test_exit_without_close_loses_no_record(speck_bundle, records_directory):
    program = (
        "import sys, flawline, flawline.line\n"
        "station = flawline.line.Station(sys.argv[1], deadline_ms=60000, records={'folder': sys.argv[2]})\n"
        "station.push(flawline.read_image(sys.argv[1] + '/golden/000.png'))"
    )
    subprocess.run(
        [sys.executable, "-c", program, speck_bundle, records_directory], check=True, timeout=TIMEOUT_SECONDS
    )
    assert [row["verdict"] for row in read_rows(records_directory)] == ["reject"]


def test_two_stations_cannot_share_a_records_directory(recording_station_factory):
    station = recording_station_factory()
    with pytest.raises(ConfigError, match="locked by another station"):
        recording_station_factory()
    station.close()
    assert recording_station_factory().ready


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE unrelated (x)", "not a flawline records file"),
        (f"CREATE TABLE parts (x); PRAGMA application_id = {0x666C6177}; PRAGMA user_version = 2", "upgrade flawline"),
        (None, "not a database"),
    ],
)
def test_incompatible_records_file_is_not_modified(recording_station_factory, records_directory, script, message):
    records_directory.mkdir(parents=True)
    path = records_directory / "records.sqlite"
    if script:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
    else:
        path.write_text("my notes" * 100)
    original_content = path.read_bytes()
    with pytest.raises(ConfigError, match=message):
        recording_station_factory()
    assert path.read_bytes() == original_content


def test_replay_reports_changes_only_for_a_different_model(
    recording_station_factory, records_directory, speck_bundle, lenient_bundle
):
    mono12_frame = RawFrame(make_defective_frame(gray_level=210).astype(np.uint16) * 16, 64, 32, "Mono12")
    with recording_station_factory(images=["pass", "reject"]) as station:
        for frame in (make_good_frame(), make_defective_frame(), make_defective_frame(gray_level=210), mono12_frame):
            station.push(frame).wait(TIMEOUT_SECONDS)
    with Detector(speck_bundle, "cpu") as original_detector, Detector(lenient_bundle, "cpu") as lenient_detector:
        assert [replayed.after for replayed in replay_stored_images(records_directory, original_detector)] == [
            "pass",
            "reject",
            "reject",
            "reject",
        ]
        changes = [
            (replayed.part, replayed.before, replayed.after)
            for replayed in replay_stored_images(records_directory, lenient_detector)
            if replayed.changed
        ]
        assert changes == [(3, "reject", "pass"), (4, "reject", "pass")]
        shutil.rmtree(records_directory)
        with pytest.raises(ConfigError, match="the records file does not exist"):
            list(replay_stored_images(records_directory, original_detector))


def test_written_items_free_queue_capacity():
    written_items = []
    with closing(
        writer.BackgroundWriter("records", written_items.extend, capacity=6, batch_size=2)
    ) as background_writer:
        for end_index in range(3, 16, 3):
            assert [background_writer.enqueue_item(item) for item in range(end_index - 3, end_index)] == [True] * 3
            wait_until(lambda end_index=end_index: len(written_items) == end_index)
    assert (written_items, background_writer.lost_count) == (list(range(15)), 0)
