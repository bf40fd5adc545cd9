import runpy
import shutil
import sys
import time
from types import SimpleNamespace

import cv2
import pytest

from flawline.images import encode_image, write_image
from flawline.line import Alarm
from flawline.line.sources import base, folder
from flawline.line.sources.folder import DirectorySettings
from flawline.line.sources.video import VideoSettings
from support.line_helpers import (
    TIMEOUT_SECONDS,
    get_cause_or_verdict,
    make_defective_frame,
    make_good_frame,
    wait_for_outcome,
    wait_until,
)


@pytest.fixture
def incoming_directory(tmp_path):
    path = tmp_path / "검사 ø"
    path.mkdir()
    return path


@pytest.fixture
def source_factory(station, exit_stack, monkeypatch):
    monkeypatch.setattr(base, "RETRY_INTERVAL_SECONDS", 0.02)

    def start_source(settings, is_triggered=False):
        source = exit_stack.enter_context(settings.create_source(station, is_triggered))
        wait_until(lambda: station.alarms.messages().get("source") != "connecting")
        return source

    return start_source


@pytest.fixture
def directory_source_factory(source_factory, incoming_directory):
    return lambda is_triggered=False, **settings: source_factory(
        DirectorySettings(path=incoming_directory, settle_ms=1, **settings), is_triggered
    )


def get_source_and_outcome(inspection):
    return inspection.source, get_cause_or_verdict(inspection)


def test_backlog_is_processed_in_order_and_each_file_once(
    directory_source_factory, incoming_directory, verdict_queue, station
):
    expected = [(f"{index:02}.png", "reject" if index % 3 else "pass") for index in range(40)]
    for name, verdict in expected:
        write_image(incoming_directory / name, make_good_frame() if verdict == "pass" else make_defective_frame())
    ignored_names = {".hidden.png", "upload.png.part", "notes.txt"}
    for name in ignored_names:
        (incoming_directory / name).write_bytes(encode_image(make_good_frame()))
    source = directory_source_factory()
    assert [get_source_and_outcome(verdict_queue.pop_next()) for _ in expected] == expected
    source.stop_thread()
    directory_source_factory()
    write_image(incoming_directory / "00.png", make_defective_frame())
    assert get_source_and_outcome(verdict_queue.pop_next()) == ("00.png", "reject")
    assert {path.name for path in incoming_directory.iterdir()} == {*ignored_names, "taken"}
    assert len(list((incoming_directory / "taken").iterdir())) == 41


def test_backlog_stays_on_disk_after_a_backend_failure(
    directory_source_factory, incoming_directory, station, verdict_queue, backend_interceptor
):
    for name in ("1.png", "2.png"):
        write_image(incoming_directory / name, make_good_frame())
    backend_interceptor.transform_outputs = lambda _: 1 / 0
    source = directory_source_factory()
    assert get_source_and_outcome(verdict_queue.pop_next()) == ("1.png", "backend")
    source.stop_thread()
    source.stopping.clear()
    source.poll_frames()
    assert (incoming_directory / "2.png").exists()


@pytest.mark.parametrize("is_triggered", [False, True])
def test_delete_removes_only_inspected_files(
    directory_source_factory, incoming_directory, station, verdict_queue, backend_interceptor, is_triggered
):
    source = directory_source_factory(is_triggered, delete=True)
    for name, verdict in [("1.png", "pass"), ("2.png", "backend")]:
        if is_triggered:
            source.request_frame(station.trigger())
        write_image(incoming_directory / name, make_good_frame())
        assert get_source_and_outcome(verdict_queue.pop_next()) == (name, verdict)
        backend_interceptor.transform_outputs = lambda _: 1 / 0
    source.stop_thread()
    assert list(incoming_directory.rglob("*.png")) == [incoming_directory / "taken" / "2.png"]


def test_quota_evicts_only_the_oldest_inspected_files_across_restarts(
    directory_source_factory, incoming_directory, verdict_queue
):
    (incoming_directory / "taken").mkdir()
    write_image(incoming_directory / "taken" / "preexisting.bmp", make_good_frame())
    quota_mb = 3.5 * len(encode_image(make_good_frame(), ".bmp")) / 1e6
    for frames in (
        {"1": make_good_frame(), "2": make_good_frame() * 0, "3": make_defective_frame()},
        {"4": make_good_frame(), "5": make_defective_frame(), "6": make_good_frame()},
    ):
        source = directory_source_factory(quota_mb=quota_mb)
        for name, frame in frames.items():
            write_image(incoming_directory / f"{name}.bmp", frame)
            verdict_queue.pop_next()
        source.stop_thread()
    remaining_paths = {
        path.relative_to(incoming_directory / "taken").as_posix() for path in incoming_directory.rglob("*.bmp")
    }
    assert remaining_paths == {"preexisting.bmp", "2.bmp", "inspected/4.bmp", "inspected/5.bmp", "inspected/6.bmp"}


def test_low_disk_space_sets_alarm_and_deletes_nothing(
    directory_source_factory, incoming_directory, station, verdict_queue, monkeypatch
):
    disk_usage = SimpleNamespace(total=100e9, free=2e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    monkeypatch.setattr(folder, "DISK_CHECK_INTERVAL_SECONDS", 0)
    write_image(incoming_directory / "1.png", make_good_frame())
    directory_source_factory()
    assert get_source_and_outcome(verdict_queue.pop_next()) == ("1.png", "pass")
    assert "2000 MB free" in station.alarms.messages()["disk"]
    disk_usage.free = 11e9
    wait_until(lambda: Alarm.DISK not in station.alarms)
    assert (incoming_directory / "taken" / "1.png").exists()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif"])
def test_partially_written_file_is_skipped_until_complete(
    directory_source_factory, incoming_directory, verdict_queue, suffix
):
    content, path = encode_image(make_defective_frame(), suffix), incoming_directory / f"a{suffix}"
    path.write_bytes(content[: len(content) * 3 // 4])
    directory_source_factory()
    write_image(incoming_directory / "later.png", make_good_frame())
    assert get_source_and_outcome(verdict_queue.pop_next()) == ("later.png", "pass")
    with path.open("ab") as file:
        file.write(content[len(content) * 3 // 4 :])
    assert get_source_and_outcome(verdict_queue.pop_next()) == (path.name, "reject")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_file_open_for_writing_is_skipped_even_if_decodable(
    directory_source_factory, incoming_directory, verdict_queue
):
    with (incoming_directory / "a.bmp").open("wb", buffering=0) as file:
        file.write(encode_image(make_good_frame(), ".bmp"))
        directory_source_factory()
        write_image(incoming_directory / "later.png", make_good_frame())
        assert get_source_and_outcome(verdict_queue.pop_next()) == ("later.png", "pass")
        file.seek(0)
        file.write(encode_image(make_defective_frame(), ".bmp"))
    assert get_source_and_outcome(verdict_queue.pop_next()) == ("a.bmp", "reject")


def test_module_imports_without_fcntl(monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)  # `flawline --help` imports every command
    assert "DirectorySource" in runpy.run_path(folder.__file__)


def test_permanently_unreadable_file_is_a_fault_and_is_retained(
    directory_source_factory, incoming_directory, verdict_queue, monkeypatch
):
    monkeypatch.setattr(folder, "UNREADABLE_TIMEOUT_SECONDS", 0.05)
    (incoming_directory / "a.png").write_bytes(encode_image(make_good_frame())[:200])
    directory_source_factory(delete=True)
    inspection = verdict_queue.pop_next()
    assert get_source_and_outcome(inspection) == ("a.png", "bad_frame")
    assert "truncated" in inspection.reason
    assert (incoming_directory / "taken" / "a.png").exists()


def test_triggered_file_is_matched_by_the_id_in_its_name(directory_source_factory, incoming_directory, station):
    write_image(incoming_directory / "cam2-0001.png", make_good_frame())  # of a previous part 1
    source = directory_source_factory(is_triggered=True)
    wait_until((incoming_directory / "unmatched" / "cam2-0001.png").exists)
    first_part, second_part = station.trigger(1), station.trigger(2)
    source.request_frame(first_part)
    source.request_frame(second_part)
    write_image(incoming_directory / "cam2-0002.png", make_good_frame())
    write_image(incoming_directory / "cam2-0001.png", make_defective_frame())
    assert [wait_for_outcome(first_part), wait_for_outcome(second_part)] == ["reject", "pass"]


def test_file_that_precedes_its_trigger_is_unmatched(directory_source_factory, incoming_directory, station):
    source = directory_source_factory(is_triggered=True)
    write_image(incoming_directory / "1.png", make_good_frame())
    wait_until(
        lambda: (
            (state := source._file_states.get("1.png"))
            and time.monotonic() - state.first_seen_time > 2 * folder.MAX_TRIGGER_LAG_SECONDS
        )
    )
    source.request_frame(part := station.trigger(1))
    wait_until(lambda: not (incoming_directory / "1.png").exists())
    write_image(incoming_directory / "1.png", make_defective_frame())
    assert wait_for_outcome(part) == "reject"
    assert (incoming_directory / "unmatched" / "1.png").exists()


def test_two_files_for_one_part_are_a_fault(directory_source_factory, incoming_directory, station):
    source, part = directory_source_factory(is_triggered=True), station.trigger(17)
    write_image(incoming_directory / "cam1-17.png", make_good_frame())
    write_image(incoming_directory / "cam2-17.png", make_defective_frame())
    wait_until(lambda: len(source._file_states) == 2)
    source.request_frame(part)
    assert wait_for_outcome(part) == "bad_frame"
    assert "cam1-17.png, cam2-17.png" in part.inspection.reason


def test_missing_directory_sets_alarm_until_it_is_recreated(
    directory_source_factory, incoming_directory, station, verdict_queue
):
    source = directory_source_factory(is_triggered=True)
    shutil.rmtree(incoming_directory)
    wait_until(lambda: not station.ready)
    source.request_frame(part := station.trigger())
    assert wait_for_outcome(part) == "no_frame"
    incoming_directory.mkdir()
    wait_until(lambda: station.ready)
    source.request_frame(part := station.trigger())
    write_image(incoming_directory / "2.png", make_good_frame())
    assert wait_for_outcome(part) == "pass"


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"FFV1"), 25, (64, 32), False)
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def test_each_video_frame_is_a_part(source_factory, incoming_directory, verdict_queue, caplog):
    frames = [frame for _ in range(15) for frame in (make_good_frame(), make_defective_frame())]
    source = source_factory(
        VideoSettings(path=write_video(incoming_directory / "a.avi", [*frames, frames[-1], make_good_frame() * 0]))
    )
    assert source.finished.wait(TIMEOUT_SECONDS)
    assert [get_cause_or_verdict(inspection) for inspection in verdict_queue.pop_all()] == [
        *["pass", "reject"] * 15,
        "frozen",
        "bad_frame",
    ]
    assert "corrupt" not in caplog.text


def test_truncated_video_logs_a_warning(source_factory, incoming_directory, caplog):
    path = write_video(incoming_directory / "a.avi", [make_good_frame() for _ in range(30)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert source_factory(VideoSettings(path=path)).finished.wait(TIMEOUT_SECONDS)
    assert "of its 30 frames" in caplog.text


def test_triggered_video_pushes_one_frame_per_trigger(source_factory, incoming_directory, station):
    source = source_factory(
        VideoSettings(path=write_video(incoming_directory / "a.avi", [make_defective_frame(), make_good_frame()])),
        is_triggered=True,
    )
    outcomes = []
    for _ in range(3):
        source.request_frame(part := station.trigger())
        outcomes.append(wait_for_outcome(part))
    assert outcomes == ["reject", "pass", "no_frame"]


@pytest.mark.parametrize(("key", "expected"), [("url", "dropped"), ("path", "pass")])
def test_live_frame_after_in_view_ms_is_dropped(incoming_directory, station, key, expected):
    source = VideoSettings(**{key: str(write_video(incoming_directory / "a.avi", [make_good_frame()]))}).create_source(
        station, is_triggered=True
    )
    source.open_input()
    source.request_frame(part := station.trigger(trigger_time=time.monotonic() - 0.3))
    source.poll_frames()
    source.close_input()
    assert wait_for_outcome(part) == expected


def test_ended_stream_sets_alarm_and_is_reopened(source_factory, incoming_directory, station, verdict_queue):
    stream_path = write_video(incoming_directory / "a.avi", [make_defective_frame(), make_good_frame()])
    source = VideoSettings(url=f"file:{stream_path}").create_source(station, is_triggered=False)
    with source:
        assert [get_cause_or_verdict(verdict_queue.pop_next()) for _ in range(4)] == [
            "reject",
            "pass",
            "frozen",
            "frozen",
        ]
        stream_path.unlink()
        wait_until(lambda: "cannot open the stream" in station.alarms.messages().get("source", ""))
        assert not station.ready


@pytest.mark.parametrize(
    ("settings_class", "key"),
    [(DirectorySettings, "folder.path"), (VideoSettings, "video.path")],
    ids=["folder", "video"],
)
def test_missing_path_stops_the_source_and_names_the_key(
    source_factory, incoming_directory, station, settings_class, key
):
    source = source_factory(settings_class(path=incoming_directory / "missing"))
    assert source.finished.wait(TIMEOUT_SECONDS)
    assert key in str(source.error)
    assert Alarm.SOURCE in station.alarms
