"""One verdict for every part, and never a false pass."""

import dataclasses
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from flawline import RawFrame, Rules
from flawline.errors import BackendError, ConfigError
from flawline.line import Alarm, Cause, StationError
from flawline.line.core.id_sequence import MAX_ID_GAP
from support.line_helpers import (
    TIMEOUT_SECONDS,
    get_cause_or_verdict,
    make_defective_frame,
    make_good_frame,
    wait_for_outcome,
    wait_until,
)


def pop_outcomes(verdict_queue):
    return [(inspection.part_id, get_cause_or_verdict(inspection)) for inspection in verdict_queue.pop_all()]


def test_verdicts_are_delivered_in_trigger_order(station, verdict_queue):
    assert station.ready
    for frame in (make_good_frame(), make_defective_frame(2), make_good_frame()):
        station.push(frame)
    station.close()
    first, second, third = verdict_queue.pop_all()
    assert [(inspection.part_id, inspection.verdict) for inspection in (first, second, third)] == [
        (1, "pass"),
        (2, "reject"),
        (3, "pass"),
    ]
    assert second.reason == "2 speck"
    assert sorted(detection["box"] for detection in second.as_dict()["detections"]) == [[0, 0, 8, 8], [8, 0, 16, 8]]


def test_frames_may_be_pushed_in_any_order(station, verdict_queue):
    first, _ = station.trigger(7), station.trigger(8)
    station.push(make_defective_frame(), 8)
    station.push(make_good_frame(), first)
    station.close()
    assert pop_outcomes(verdict_queue) == [(7, "pass"), (8, "reject")]


@pytest.mark.parametrize(
    ("settings", "part_ids", "expected_ids"),
    [
        ({}, [1, 2, 4, 5], [1, 2, 3, 4, 5]),
        ({}, [65534, 65535, 0, 1], [65534, 65535, 0, 1]),
        ({}, [65535, 65536], [65535, 65536]),
        ({}, [65534, 1], [65534, 65535, 0, 1]),
        ({"first_id": 1, "last_id": 65535}, [65535, 1, 3], [65535, 1, 2, 3]),
    ],
)
def test_missed_trigger_is_a_fault_and_later_ids_stay_aligned(
    station_factory, verdict_queue, settings, part_ids, expected_ids
):
    station = station_factory(**settings)
    for part_id in part_ids:
        station.push(make_good_frame(), part_id)
    station.close()
    assert pop_outcomes(verdict_queue) == [
        (part_id, "pass" if part_id in part_ids else "missed_trigger") for part_id in expected_ids
    ]


def test_duplicate_id_is_a_fault_and_counter_reset_is_accepted(station, verdict_queue):
    for part_id in (500, 500, 501, 1, 2):
        station.push(make_good_frame(), part_id)
    station.close()
    outlier_cause = "out_of_sequence"
    assert pop_outcomes(verdict_queue) == [
        (500, "pass"),
        (500, outlier_cause),
        (501, "pass"),
        (1, outlier_cause),
        (2, "pass"),
    ]


def test_two_outlier_ids_cause_no_duplicate_verdicts(station, verdict_queue):
    for part_id in (8, 9, 10, 7, 10, 11):
        station.push(make_good_frame(), part_id)
    station.close()
    assert pop_outcomes(verdict_queue)[3:] == [(7, "out_of_sequence"), (10, "out_of_sequence"), (11, "pass")]


def test_cause_serializes_as_its_name_and_has_the_documented_code(station):
    inspection = station.fault("no image", cause="dropped").wait(TIMEOUT_SECONDS)
    assert inspection.cause == f"{inspection.cause}" == inspection.as_dict()["cause"] == "dropped"
    with pytest.raises(ConfigError, match="must be one of missed_trigger"):
        station.fault("no image", cause=3)
    assert not station.open_part_count
    manual_text = (Path(__file__).parents[3] / "docs" / "line.md").read_text(encoding="utf-8")
    assert all(f"| {cause.code} | `{cause}` |" in manual_text for cause in Cause)


def test_expired_missed_id_does_not_match_a_new_part(station):
    for part_id in (0, 2, MAX_ID_GAP, MAX_ID_GAP + 100):
        station.push(make_good_frame(), part_id).wait(TIMEOUT_SECONDS)
    assert wait_for_outcome(station.push(make_good_frame(), 1)) == "out_of_sequence"


@pytest.mark.parametrize("part_id", [-1, 1.0, "7", 2**63])
def test_invalid_part_id_raises(station, part_id):
    with pytest.raises(ConfigError, match="must be an integer from 0"):
        station.push(make_good_frame(), part_id)
    assert not station.open_part_count


def test_second_frame_for_a_part_raises(station):
    part = station.push(make_defective_frame())
    with pytest.raises(ConfigError, match="already has a frame"):
        station.push(make_good_frame(), part)
    assert wait_for_outcome(part) == "reject"


@pytest.mark.parametrize(
    ("frame", "cause", "reason"),
    [
        (np.zeros((32, 64), np.uint8), "bad_frame", "blank"),
        (np.full((32, 64), 255, np.uint8), "bad_frame", "blank"),
        (np.random.default_rng(0).integers(2, 6, (32, 64), np.uint8), "bad_frame", "blank"),
        (RawFrame(make_good_frame().tobytes()[:1000], 64, 32, "Mono8"), "bad_frame", "truncated"),
        (np.full((32, 64), np.nan), "bad_frame", "NaN"),
        (make_good_frame().astype(np.int32), "bad_frame", "int32"),
        (np.empty((0, 0), np.uint8), "bad_frame", "0x0"),
        (None, "bad_frame", "NoneType"),
        (np.zeros((32, 64), "M8[s]"), "bad_frame", "datetime"),
        (make_good_frame((1024, 512)), "bad_frame", 'fit="tile"'),
        (make_defective_frame(6), "overflow", "overflow"),
    ],
    ids=[
        "black",
        "saturated",
        "dark noise",
        "truncated",
        "nan",
        "type",
        "empty",
        "none",
        "dates",
        "oversized",
        "overflow",
    ],
)
def test_invalid_frame_is_a_fault_and_station_stays_ready(station_factory, tmp_path, frame, cause, reason):
    station = station_factory(records={"folder": tmp_path, "images": ["fault"]})
    inspection = station.push(frame).wait(TIMEOUT_SECONDS)
    assert (inspection.verdict, get_cause_or_verdict(inspection)) == ("fault", cause)
    assert reason in inspection.reason
    assert wait_for_outcome(station.push(make_good_frame())) == "pass"
    assert station.ready
    assert not station.alarms.messages()


def test_fit_tile_detects_defects_in_large_frames(station_factory):
    frame = make_good_frame((256, 128))
    frame[100, 200] = 255
    tiled_inspection = station_factory(fit="tile").push(frame).wait(TIMEOUT_SECONDS)
    (left, top, right, bottom), *other_boxes = tiled_inspection.result.boxes
    assert tiled_inspection.verdict == "reject"
    assert left <= 200 < right and top <= 100 < bottom and not other_boxes
    assert wait_for_outcome(station_factory(fit="resize").push(frame)) == "pass"


@pytest.mark.parametrize("convert_frame", [np.copy, lambda frame: RawFrame(frame.tobytes(), 64, 32, "Mono8")])
def test_duplicate_frame_is_frozen_unless_one_pixel_differs(station, convert_frame):
    frame = make_good_frame()
    outcomes = [wait_for_outcome(station.push(convert_frame(frame))) for _ in range(3)]
    frame[31, 62] += 1
    assert [*outcomes, wait_for_outcome(station.push(convert_frame(frame)))] == ["pass", "frozen", "frozen", "pass"]


def test_replayed_ring_buffer_frames_are_frozen(station):
    ring_buffer = [make_good_frame() for _ in range(200)]
    assert {wait_for_outcome(station.push(frame)) for frame in ring_buffer} == {"pass"}
    replayed = [station.push(frame).wait(TIMEOUT_SECONDS) for frame in ring_buffer]
    assert {get_cause_or_verdict(inspection) for inspection in replayed} == {"frozen"}
    assert replayed[6].reason.endswith("frame of part 7")


def test_recurring_frame_stays_in_repeat_window_while_others_are_evicted(station_factory):
    station, stuck_frame, old_frame = (
        station_factory(repeat_window=3),
        make_good_frame((128, 32))[:, ::2],
        make_good_frame(),
    )
    frames = [old_frame, *(frame for _ in range(4) for frame in (stuck_frame, make_good_frame())), old_frame]
    outcomes = [wait_for_outcome(station.push(frame, copy=False)) for frame in frames]
    assert outcomes == ["pass", "pass", "pass", *["frozen", "pass"] * 3, "pass"]


def test_buffer_may_be_reused_after_push(station, backend_interceptor):
    backend_interceptor.pause_results()
    buffer, parts = make_good_frame(), []
    for make_frame in [make_defective_frame, make_good_frame] * 5:
        buffer[:] = make_frame()
        parts.append(station.push(buffer))
    buffer[:] = make_good_frame()
    backend_interceptor.resume_results()
    assert [wait_for_outcome(part) for part in parts] == ["reject", "pass"] * 5


def test_rules_are_applied(station_factory):
    station = station_factory(rules=Rules(classes={"speck": {"allowed": 1}}))
    assert [wait_for_outcome(station.push(make_defective_frame(speck_count))) for speck_count in (1, 2)] == [
        "pass",
        "reject",
    ]


def test_frame_after_the_deadline_causes_no_second_verdict(station_factory, verdict_queue):
    station = station_factory(deadline_ms=20)
    assert wait_for_outcome(station.trigger(5)) == "no_frame"
    station.push(make_good_frame(), 5)
    station.close()
    assert pop_outcomes(verdict_queue) == [(5, "no_frame")]


def test_late_fault_does_not_wait_for_the_backend(station_factory, verdict_queue, backend_interceptor):
    station = station_factory(deadline_ms=50, hang_timeout_ms=120_000)
    backend_interceptor.pause_results()
    assert wait_for_outcome(station.push(make_good_frame())) == "late"
    backend_interceptor.resume_results()
    station.close()
    assert pop_outcomes(verdict_queue) == [(1, "late")]
    assert station.failure == ""


def test_deadline_starts_at_trigger_time(station):
    assert (
        wait_for_outcome(station.push(make_good_frame(), trigger_time=time.monotonic() - station.settings.deadline))
        == "late"
    )


def test_pass_delayed_by_a_slow_callback_is_late(station_factory):
    unblocked = threading.Event()
    station = station_factory(lambda _: unblocked.wait(TIMEOUT_SECONDS))
    station.push(make_good_frame())
    part = station.push(make_good_frame(), trigger_time=time.monotonic() - station.settings.deadline + 0.5)
    wait_until(lambda: time.monotonic() > part.due_time)
    unblocked.set()
    assert wait_for_outcome(part) == "late"


def test_overload_drops_oldest_frames_and_keeps_verdicts_aligned(station_factory, verdict_queue, backend_interceptor):
    station = station_factory(queue_size=4)
    backend_interceptor.pause_results()
    expected_verdicts = ["pass", "reject"] * 15
    for part_id, verdict in enumerate(expected_verdicts, 1):
        station.push(make_good_frame() if verdict == "pass" else make_defective_frame(), part_id)
        if part_id <= 2:
            backend_interceptor.wait_for_blocked_frames()
        assert station.queued_frame_count <= 4
    backend_interceptor.resume_results()
    station.close()
    assert pop_outcomes(verdict_queue) == list(
        enumerate([*expected_verdicts[:2], *["dropped"] * 24, *expected_verdicts[-4:]], 1)
    )


def test_concurrent_threads_receive_their_own_verdicts(station_factory, verdict_queue):
    station = station_factory()

    def push_frames(speck_count):
        return [
            len(station.push(make_defective_frame(speck_count)).wait(TIMEOUT_SECONDS).result.boxes) for _ in range(25)
        ]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(push_frames, range(4))) == [[speck_count] * 25 for speck_count in range(4)]
        pool.submit(station.close).result()
    assert [inspection.part_id for inspection in verdict_queue.pop_all()] == list(range(1, 101))


def raise_backend_error(_):
    raise BackendError("the device was disconnected")


def decrement_sequence(outputs):
    return [dataclasses.replace(output, sequence=output.sequence - 1) for output in outputs]


@pytest.mark.parametrize(
    ("transform_outputs", "reason"), [(raise_backend_error, "was disconnected"), (decrement_sequence, "previous frame")]
)
def test_backend_error_faults_all_parts_until_reload(
    station, backend_interceptor, speck_bundle, transform_outputs, reason
):
    assert wait_for_outcome(station.push(make_good_frame())) == "pass"
    identity_transform, backend_interceptor.transform_outputs = backend_interceptor.transform_outputs, transform_outputs
    inspection = station.push(make_good_frame()).wait(TIMEOUT_SECONDS)
    assert get_cause_or_verdict(inspection) == "backend"
    assert reason in inspection.reason
    backend_interceptor.transform_outputs = identity_transform
    assert wait_for_outcome(station.push(make_good_frame())) == "backend"
    assert not station.ready
    wait_until(lambda: Alarm.BACKEND in station.alarms)
    station.reload(speck_bundle)
    assert station.ready
    assert wait_for_outcome(station.push(make_good_frame())) == "pass"
    wait_until(lambda: Alarm.BACKEND not in station.alarms)


def test_hung_backend_faults_all_parts_and_does_not_block_close(station_factory, verdict_queue, backend_interceptor):
    station = station_factory(hang_timeout_ms=100)
    backend_interceptor.pause_results()
    parts = [station.push(make_good_frame()) for _ in range(4)]
    assert [wait_for_outcome(part) for part in parts] == ["backend"] * 4
    assert "hung" in station.failure
    assert not station.ready
    station.close()
    assert len(verdict_queue.pop_all()) == 4


@pytest.mark.parametrize("error", [ValueError("no diverter"), SystemExit(3)])
def test_callback_exception_sets_alarm_until_next_success(station_factory, error):
    def handle_verdict(inspection):
        if inspection.part_id == 1:
            raise error

    station = station_factory(handle_verdict)
    station.push(make_good_frame()).wait(TIMEOUT_SECONDS)
    assert repr(error) in station.alarms.messages()["callback"]
    assert wait_for_outcome(station.push(make_defective_frame())) == "reject"
    assert not station.alarms.messages()


def test_listener_exception_does_not_skip_other_listeners(station_factory, verdict_queue):
    station = station_factory(lambda _: sys.exit())
    station.add_listener(lambda _, inspection: verdict_queue.put(inspection))
    station.push(make_defective_frame())
    assert verdict_queue.pop_next().verdict == "reject"


def test_hung_callback_stops_the_station(station_factory):
    unblocked = threading.Event()
    station = station_factory(lambda _: unblocked.wait(TIMEOUT_SECONDS), hang_timeout_ms=100)
    station.fault("no frame")
    assert "callback hung" in wait_until(lambda: station.failure)
    with pytest.raises(StationError, match="callback hung"):
        station.trigger()
    unblocked.set()


def test_close_finishes_open_parts_and_faults_new_ones(station, verdict_queue, backend_interceptor):
    backend_interceptor.pause_results()
    station.push(make_defective_frame())
    triggered_part = station.trigger()
    close_thread = threading.Thread(target=station.close)
    close_thread.start()
    wait_until(lambda: not station.ready)
    station.push(make_good_frame(), triggered_part)
    station.push(make_good_frame())
    backend_interceptor.resume_results()
    close_thread.join()
    assert pop_outcomes(verdict_queue) == [(1, "reject"), (2, "pass"), (3, "stopping")]
    with pytest.raises(StationError, match="closed"):
        station.push(make_good_frame())


def test_close_leaks_no_threads(station_factory, tmp_path):
    initial_threads = set(threading.enumerate())
    station = station_factory(records={"folder": tmp_path})
    station.push(make_defective_frame())
    station.close()
    assert set(threading.enumerate()) <= initial_threads


def test_drift_sets_and_clears_alarm_without_changing_verdicts(station):
    def inspect_frames(frames):
        return {wait_for_outcome(station.push(frame)) for frame in itertools.islice(frames, 50)}

    assert inspect_frames(make_good_frame() // 2 for _ in itertools.count()) == {"pass"}
    message = wait_until(lambda: station.alarms.messages().get("drift"))
    assert message.startswith("brightness is 0.19")
    assert message.endswith("outside the training range 0.300 to 0.500")
    inspect_frames(make_good_frame() for _ in itertools.count())
    wait_until(lambda: Alarm.DRIFT not in station.alarms)


def test_blurred_frames_set_drift_alarm(station, station_factory):
    for _ in range(10):
        station.push(make_good_frame()).wait(TIMEOUT_SECONDS)
    assert station.drift.describe_drift(station.model) is None
    for _ in range(20):
        edge_frame = np.where(np.arange(64) < 32, make_good_frame(), 160).astype(np.uint8)
        station.push(cv2.GaussianBlur(edge_frame, (0, 0), 3)).wait(TIMEOUT_SECONDS)
    assert "check the focus" in wait_until(lambda: station.alarms.messages().get("drift"))
    assert station.drift.describe_drift(station_factory(fit="resize").model) is None


@pytest.mark.parametrize("convert_frame", [np.copy, lambda frame: RawFrame(frame.tobytes(), 32, 24, "Mono8")])
def test_half_resolution_frame_passes_only_with_fit(station_factory, convert_frame):
    inspection = station_factory().push(convert_frame(make_good_frame((32, 24)))).wait(TIMEOUT_SECONDS)
    assert (get_cause_or_verdict(inspection), inspection.reason[:18]) == ("bad_frame", "the frame is 32x24")
    assert wait_for_outcome(station_factory(fit="resize").push(convert_frame(make_good_frame((32, 24))))) == "pass"


def test_underexposed_frames_are_faults_and_set_drift_alarm(station):
    assert {wait_for_outcome(station.push(make_good_frame() // 4)) for _ in range(10)} == {"bad_frame"}
    wait_until(lambda: Alarm.DRIFT in station.alarms)


def test_future_trigger_time_does_not_extend_the_deadline(station_factory):
    station = station_factory(deadline_ms=20)
    part = station.trigger(trigger_time=time.monotonic() + 5)
    assert part.due_time < time.monotonic() + station.settings.deadline
    assert wait_for_outcome(part) == "no_frame"
