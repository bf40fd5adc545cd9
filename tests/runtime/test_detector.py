import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from flawline import Detector, FlawlineError, Rules
from flawline.backends.cpu.loader import open_cpu_backend
from flawline.errors import BackendError, ConfigError, FrameError
from support.stub_model import get_box_centres, make_plate_frame

SPECK_POSITIONS = [(x, y) for y in (36, 44, 52) for x in range(4, 64, 8)]


def test_result_verdicts_and_dtypes(detector):
    defective_result, good_result = detector(make_plate_frame((12, 44))), detector(make_plate_frame())
    assert (defective_result.verdict, defective_result.reason, good_result.verdict) == ("reject", "1 speck", "pass")
    assert defective_result.boxes.tolist() == [[8, 40, 16, 48]]
    assert defective_result.scores == pytest.approx([0.88], abs=0.01)
    assert detector.classes[defective_result.class_ids[0]] == "speck"
    assert (good_result.boxes.shape, good_result.boxes.dtype, defective_result.boxes.dtype) == (
        (0, 4),
        np.float32,
        np.float32,
    )
    assert detector.backend.startswith("cpu")


def test_lazily_computed_boxes_belong_to_the_current_frame(detector):
    for level in (0, 10, 4, 0):
        frame = make_plate_frame((4, 4))
        frame[32:48, 16:32] = level
        half_size = 16 * (0.5 + 4 * level / 255)
        result = detector(frame)
        expected = [[24 - half_size, 40 - half_size, 24 + half_size, 40 + half_size]]
        np.testing.assert_allclose(result.boxes[result.class_ids == 1], expected, atol=0.2)


@pytest.mark.parametrize(
    "run_frames",
    [
        lambda detector, frames: [detector(frame) for frame in frames],
        lambda detector, frames: [future.result() for future in [detector.submit(frame) for frame in frames]],
        lambda detector, frames: list(detector.stream(frames)),
        lambda detector, frames: list(detector.stream(iter(frames))),
        lambda detector, frames: detector.batch(frames),
    ],
    ids=["call", "submit", "stream", "stream an iterator", "batch"],
)
def test_results_are_in_order_and_own_their_data(detector, run_frames):
    frames = [make_plate_frame(position) for position in SPECK_POSITIONS]
    frames[5], frames[6] = np.full((64, 64), np.nan), make_plate_frame()
    results = run_frames(detector, frames)
    assert [get_box_centres(result) for result in results] == [
        [] if index in (5, 6) else [position] for index, position in enumerate(SPECK_POSITIONS)
    ]
    assert [result.verdict for result in results[4:8]] == ["reject", "fault", "pass", "reject"]
    assert run_frames(detector, []) == []


@pytest.mark.parametrize(("fit", "size"), [(None, (64, 64)), ("tile", (64, 166))])
@pytest.mark.parametrize("run_frames", [Detector.stream, Detector.batch])
def test_source_may_reuse_its_buffer_after_a_frame_is_submitted(detector_factory, fit, size, run_frames):
    detector, buffer = detector_factory(fit), make_plate_frame(size=size)
    positions = [(x, size[1] - 4) for x in range(4, 64, 8)]

    def generate_frames():
        for position in positions:
            buffer[:] = make_plate_frame(position, size=size)
            yield buffer
            buffer[:] = 0

    assert [get_box_centres(result) for result in run_frames(detector, generate_frames())] == [
        [position] for position in positions
    ]


@pytest.mark.parametrize("container_type", [list, iter])
def test_stream_yields_pending_results_before_raising(detector, container_type):
    results = detector.stream(
        container_type([make_plate_frame(), make_plate_frame((4, 4)), np.zeros(3), make_plate_frame()])
    )
    assert [next(results).verdict, next(results).verdict] == ["pass", "reject"]
    with pytest.raises(FrameError, match="shape"):
        next(results)


def test_stream_prefetch_is_bounded_and_stops_on_close(detector):
    frame_counter = itertools.count()
    results = detector.stream(make_plate_frame() for _ in frame_counter)
    next(results)
    results.close()
    assert next(frame_counter) <= detector.depth
    assert "flawline-stream" not in {thread.name for thread in threading.enumerate()}
    assert detector(make_plate_frame((4, 4))).verdict == "reject"


@pytest.mark.parametrize("burst_size", [1, 5])
def test_stream_yields_results_while_the_source_blocks(bundle, burst_size):
    backend, result_semaphore = open_cpu_backend(bundle), threading.Semaphore(0)
    finish = backend.finish_jobs
    backend.finish_jobs = lambda slot: time.sleep(0.01) or finish(slot)

    def generate_frames():
        for _ in range(2):
            yield from [make_plate_frame()] * burst_size
            assert all(result_semaphore.acquire(timeout=20) for _ in range(burst_size))

    with Detector.from_backend(backend, bundle.manifest) as detector:
        assert len([result_semaphore.release() for _ in detector.stream(generate_frames())]) == 2 * burst_size


def test_iterator_frames_run_concurrently(bundle):
    backend, barrier = open_cpu_backend(bundle), threading.Barrier(2)
    start, finish = backend.start_jobs, backend.finish_jobs
    backend.start_jobs = lambda slot, jobs: (start(slot, jobs), slot == 1 and barrier.wait(20))
    backend.finish_jobs = lambda slot: (slot == 0 and barrier.wait(20), finish(slot))[1]
    with Detector.from_backend(backend, bundle.manifest) as detector:
        assert [result.verdict for result in detector.stream(iter([make_plate_frame(), make_plate_frame((4, 4))]))] == [
            "pass",
            "reject",
        ]


def test_created_called_and_closed_on_different_threads(bundle):
    with (
        ThreadPoolExecutor(1) as constructor_pool,
        ThreadPoolExecutor(4) as caller_pool,
        ThreadPoolExecutor(1) as close_pool,
    ):
        detector = constructor_pool.submit(Detector, bundle, "cpu").result()
        actual_centres = caller_pool.map(
            lambda position: get_box_centres(detector(make_plate_frame(position))), SPECK_POSITIONS * 8
        )
        assert list(actual_centres) == [[position] for position in SPECK_POSITIONS * 8]
        close_pool.submit(detector.close).result()
    with pytest.raises(ConfigError, match="closed"):
        detector(make_plate_frame())


def test_close_finishes_pending_frames_and_joins_threads(bundle):
    initial_threads = set(threading.enumerate())
    with Detector(bundle, "cpu") as detector:
        futures = [detector.submit(make_plate_frame(position)) for position in SPECK_POSITIONS[:4]]
    assert [get_box_centres(future.result(0)) for future in futures] == [[position] for position in SPECK_POSITIONS[:4]]
    assert set(threading.enumerate()) <= initial_threads
    detector.close()


def test_a_callback_may_submit_and_close(detector):
    closed_event = threading.Event()

    def close_detector(_):
        detector.close()
        closed_event.set()

    detector.submit(make_plate_frame()).add_done_callback(
        lambda _: detector.submit(make_plate_frame()).add_done_callback(close_detector)
    )
    assert closed_event.wait(10)


def test_array_from_lend_is_a_valid_frame(detector):
    frame = detector.lend((64, 64))
    frame[:] = make_plate_frame((12, 44))
    assert get_box_centres(detector(frame)) == [(12, 44)]


def raise_backend_error(*_):
    raise BackendError("the device is lost")


@pytest.mark.parametrize("failure_mode", ["start_jobs", "finish_jobs", "replay"])
def test_backend_failure_returns_a_fault_and_later_calls_raise(bundle, failure_mode, caplog):
    backend = open_cpu_backend(bundle)
    with Detector.from_backend(backend, bundle.manifest) as detector:
        assert detector(make_plate_frame()).verdict == "pass"
        if failure_mode == "replay":
            finish = backend.finish_jobs
            backend.finish_jobs = lambda slot: [replace(output, sequence=1) for output in finish(slot)]
        else:
            setattr(backend, failure_mode, raise_backend_error)
        result = detector(make_plate_frame())
        assert result.verdict == "fault"
        assert result.reason == detector.failure
        assert result.reason in caplog.text
        with pytest.raises(BackendError, match="no more frames"):
            detector(make_plate_frame())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_output_is_a_fault(bundle, value):
    backend = open_cpu_backend(bundle)
    finish = backend.finish_jobs

    def inject_non_finite_logit(slot):
        network = backend._slot_requests[slot]
        network.trunk.wait()
        network.class_logits[-1, 0] = value
        return finish(slot)

    backend.finish_jobs = inject_non_finite_logit
    with Detector.from_backend(backend, bundle.manifest) as detector:
        result = detector(make_plate_frame())
    assert (result.verdict, result.reason) == ("fault", "the network output contains NaN or infinite values")


def test_exceeding_max_detections_is_a_fault(detector_factory):
    detector = detector_factory(input_size=(320, 320), rules=Rules(classes={"speck": {"allowed": 5000}}))
    frame = make_plate_frame(*[(x, y) for x in range(4, 320, 8) for y in range(100, 300, 8)], size=(320, 320))
    frame[48:64, 48:64] = 10
    result = detector(frame)
    assert (result.verdict, result.overflow, len(result.boxes)) == ("fault", True, 300)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "cuda:N"),
        ({"device": "cpu:1"}, "cuda:N"),
        ({"device": "cuda:99"}, "can't be used"),
        ({"fit": "crop"}, "tile"),
        ({"threads": 0}, "threads must be a positive integer, got 0"),
        ({"rules": ["speck"]}, "TOML"),
        ({"golden": "."}, "its own golden frames"),
    ],
)
def test_invalid_arguments_raise_specific_errors(bundle, options, message):
    with pytest.raises(FlawlineError, match=message):
        Detector(bundle, **options)


@pytest.mark.parametrize(("size", "input_size"), [((1920, 1080), 1280), ((641, 479), 640), ((4096, 128), 2048)])
def test_corner_markers_map_back_through_the_backends_padding(detector_factory, size, input_size):
    detector = detector_factory("resize", input_size=(input_size, 736))
    frame, half_size = make_plate_frame(size=size), 8 * size[0] / input_size  # the stub model's boxes are full cells
    corners = np.array([(x, y) for x in (4, size[0] - 4) for y in (4, size[1] - 4)])
    for x, y in corners:
        frame[y - 2 : y + 2, x - 2 : x + 2] = 255
    result = detector(frame)
    boxes = result.boxes[:, None]
    contains_corner = ((boxes[..., :2] <= corners + 1) & (boxes[..., 2:] >= corners - 1)).all(-1)
    assert contains_corner.any(0).all()
    assert (np.abs(boxes - np.tile(corners, 2)).max(-1).min(1) <= half_size + 3).all()


def test_frame_in_flight_during_a_failure_is_a_fault(bundle):
    backend, both_started = open_cpu_backend(bundle), threading.Event()
    finish = backend.finish_jobs

    def fail_once(slot):
        both_started.wait(20)
        backend.finish_jobs = finish
        raise_backend_error(finish(slot))

    backend.finish_jobs = fail_once
    with Detector.from_backend(backend, bundle.manifest) as detector:
        futures = [detector.submit(make_plate_frame()) for _ in range(2)]
        both_started.set()
        assert [future.result().verdict for future in futures] == ["fault", "fault"]
