"""The real backend and kernels on the emulated device: input modes, ordering, slots and graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cupy.cuda import driver, runtime

from flawline.backends.cuda.backend import GpuBackend
from flawline.errors import ModelError
from flawline.imaging.frames import check_frame
from flawline.imaging.pixel_formats import RawFrame
from flawline.imaging.windows import Window
from flawline.inference.backend import Job
from flawline.inference.parity import check_parity
from flawline.manifest import FrameProfile
from support.stub_engine import StubEngine, get_speck_boxes, make_part_frame, make_stub_manifest, record_stub_golden

MANIFEST = make_stub_manifest()


def make_job(frame, sequence=1):
    frame = check_frame(frame, MANIFEST)
    return Job(sequence, frame, [Window.from_full_frame(frame.size, MANIFEST.input_size)])


@pytest.fixture(params=[False, True], ids=["discrete", "integrated"])
def backend(request, device):
    device.is_integrated = request.param
    backend = GpuBackend(lambda: StubEngine(device, MANIFEST, batch_size=2), MANIFEST)
    yield backend
    backend.close()


def test_every_slot_and_batch_index_passes_the_parity_check(backend):
    assert backend.has_cuda_graphs
    assert check_parity(backend, record_stub_golden(MANIFEST), MANIFEST).score < 0.005


def test_alternating_good_and_defective_parts_get_the_expected_results(detector_factory):
    detector = detector_factory()
    frames = [make_part_frame((index % 8, 3)) if index % 2 else make_part_frame(seed=index) for index in range(12)]
    results = list(detector.stream(frames))
    assert [result.verdict for result in results] == ["pass", "reject"] * 6
    assert [result.boxes.tolist() for result in results[1::2]] == [get_speck_boxes((x % 8, 3)) for x in range(1, 12, 2)]


def test_frame_needs_one_upload_one_graph_launch_one_sync_and_no_allocation(device, detector_factory):
    detector = detector_factory()
    device.call_counts.clear(), device.copies.clear(), device.emulator.launched_kernels.clear()
    detector(make_part_frame((1, 1)))
    assert device.call_counts == {"memcpyAsync": 1, "graphLaunch": 1, "streamSynchronize": 1}
    assert device.copies == [("upload", 64 * 32)]
    assert len(device.emulator.launched_kernels) == 1


def test_slots_finish_in_any_order_and_host_frames_are_reusable_after_start(backend):
    buffer = np.empty((32, 64), np.uint8)
    for slot_index in range(3):
        buffer[:] = make_part_frame((slot_index, 3))
        backend.start_jobs(slot_index, [make_job(buffer, slot_index + 1)])
        buffer[:] = 0
    outputs = {slot_index: backend.finish_jobs(slot_index)[0] for slot_index in (2, 0, 1)}
    backend.start_jobs(0, [make_job(make_part_frame((7, 0)))])
    backend.finish_jobs(0)
    for slot_index, output in outputs.items():
        assert output.sequence == slot_index + 1
        assert output.detections[0].boxes.tolist() == get_speck_boxes((slot_index, 3))


def test_pinned_buffer_is_read_without_a_host_copy(device, backend):
    pinned_buffer = backend.allocate_host_array((40, 80), np.dtype(np.uint8))
    for view in (pinned_buffer[4:36, 8:72], RawFrame(memoryview(pinned_buffer[:32]), 64, 32, "Mono8", 80)):
        device.copies.clear()
        backend.start_jobs(0, [make_job(view)])
        pixels = pinned_buffer[:32, :64] if isinstance(view, RawFrame) else view
        pixels[:] = make_part_frame((2, 3))  # not detected if `start` copied the frame
        assert backend.finish_jobs(0)[0].detections[0].boxes.tolist() == get_speck_boxes((2, 3))
        assert len(device.copies) == (0 if device.is_integrated else 1)


def test_pinned_buffer_is_reusable_after_its_result_is_ready(detector_factory):
    detector = detector_factory()
    buffers, futures = [detector.lend((32, 64)) for _ in range(2)], []
    for index in range(8):
        if index >= 2:
            futures[index - 2].result()
        buffers[index % 2][:] = make_part_frame((index, 3))
        futures.append(detector.submit(buffers[index % 2]))
    assert [future.result().boxes.tolist() for future in futures] == [get_speck_boxes((x, 3)) for x in range(8)]


def test_pinned_buffer_stays_valid_during_inference_and_after_close(device, backend):
    pinned_buffer, retained_buffer = (
        backend.allocate_host_array((32, 64), np.dtype(np.uint8)),
        backend.allocate_host_array((4,), np.dtype(np.uint16)),
    )
    pinned_buffer[:] = make_part_frame((4, 0))
    backend.start_jobs(0, [make_job(pinned_buffer)])
    del pinned_buffer
    assert backend.finish_jobs(0)[0].detections[0].boxes.tolist() == get_speck_boxes((4, 0))
    backend.close()
    assert (device.resource_counts["memory"], retained_buffer.tolist()) == (1, [0] * 4)
    del retained_buffer
    assert device.resource_counts["memory"] == 0


@pytest.mark.parametrize(
    ("make_view", "uploaded_bytes"),
    [
        (lambda image: np.ascontiguousarray(image[..., ::-1])[..., ::-1], 3 * 2048),
        (lambda image: np.ascontiguousarray(image.transpose(1, 0, 2)[::-1])[::-1].transpose(1, 0, 2), 3 * 2048),
        (lambda image: np.pad(image, ((0, 0), (0, 2), (0, 0)))[:, :64], 3 * (2048 + 62)),
        (lambda image: np.pad(image, ((0, 0), (500, 0), (0, 0)))[:, 500:], 3 * 2048),
    ],
    ids=["reversed channels", "transposed", "padded rows", "narrow crop"],
)
def test_reads_strided_host_frames(device, detector_factory, make_view, uploaded_bytes):
    detector = detector_factory(make_stub_manifest(channels=3))
    image = np.dstack([make_part_frame((0, 0)), make_part_frame((1, 1)), make_part_frame((6, 2))])
    assert detector(make_view(image)).boxes.tolist() == get_speck_boxes((6, 2))
    assert device.copies[-1] == ("upload", uploaded_bytes)


def test_frames_are_batched_and_a_partial_batch_leaves_no_stale_state(detector_factory):
    detector = detector_factory(batch_size=4)
    initial_count = detector.engine.inference_count
    frames = [make_part_frame((index, 3)) for index in range(5)] + [make_part_frame(size=(128, 64))]
    expected_boxes = [*(get_speck_boxes((x, 3)) for x in range(5)), []]
    assert [result.boxes.tolist() for result in detector.batch(frames)] == expected_boxes
    assert detector.engine.inference_count - initial_count == 2
    assert detector(make_part_frame()).verdict == "pass"


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_tiled_frame_is_uploaded_once(device, detector_factory, batch_size):
    profile = FrameProfile(width=(64, 64), height=(32, 32), brightness=(0, 1), contrast=(0, 1), scale=1)
    detector = detector_factory(make_stub_manifest(training_frames=profile), batch_size, fit="tile")
    device.copies.clear(), device.call_counts.clear()
    frame = make_part_frame((0, 0), (19, 9), size=(160, 80))
    result = detector(frame)
    assert sorted(result.boxes.tolist()) == get_speck_boxes((0, 0), (19, 9))
    assert result.stats.brightness == pytest.approx(frame.mean() / 255)
    assert (device.copies, device.call_counts["streamSynchronize"]) == ([("upload", 160 * 80)], 1)
    assert device.call_counts["graphLaunch"] == -(-9 // batch_size)


@pytest.mark.parametrize("is_integrated", [False, True])
def test_large_frame_is_uploaded_in_chunks(device, monkeypatch, detector_factory, is_integrated):
    monkeypatch.setattr("flawline.backends.cuda.staging._CHUNK_BYTES", 900)
    device.is_integrated = is_integrated
    detector = detector_factory()
    device.copies.clear()
    flipped_frame = make_part_frame((0, 0), (4, 2), (7, 3))[::-1]
    assert detector(flipped_frame).boxes.tolist() == get_speck_boxes((7, 0), (4, 1), (0, 3))
    assert [size for _, size in device.copies] == ([] if is_integrated else [900, 900, 248])


def test_staging_buffer_grows_once_for_a_large_frame(device, monkeypatch, detector_factory):
    monkeypatch.setattr("flawline.backends.cuda.staging._INITIAL_CAPACITY_BYTES", 2048)
    detector = detector_factory()
    large_frame = make_part_frame((2, 3)).repeat(3, 0).repeat(3, 1)
    assert detector(large_frame).boxes.tolist() == [[48, 72, 72, 96]]
    device.call_counts.clear()
    assert [detector(frame).verdict for frame in (make_part_frame(), large_frame)] == ["pass", "reject"]
    assert not device.call_counts["malloc"] + device.call_counts["hostAlloc"]


@pytest.mark.parametrize("pixel_value", [0, 255])
def test_a_blank_frame_is_a_fault(detector_factory, pixel_value):
    assert detector_factory()(np.full((32, 64), pixel_value, np.uint8)).verdict == "fault"


def test_detector_is_created_called_and_closed_on_different_threads(device, detector_factory):
    with (
        ThreadPoolExecutor(1) as open_executor,
        ThreadPoolExecutor(4) as call_executor,
        ThreadPoolExecutor(1) as close_executor,
    ):
        detector = open_executor.submit(detector_factory).result()
        results = call_executor.map(detector, [make_part_frame((index % 8, 3)) for index in range(40)])
        assert [result.boxes.tolist() for result in results] == [get_speck_boxes((x % 8, 3)) for x in range(40)]
        close_executor.submit(detector.close).result()
    assert detector.engine.closed


def test_the_callers_gpu_stays_current(device, detector_factory):
    runtime.setDevice(0)
    caller_context = driver.ctxGetCurrent()
    detector = detector_factory(device_index=1)
    assert detector.backend == "cuda:1 Emulated device: stub"
    assert detector(make_part_frame((1, 1))).verdict == "reject"
    detector.close()
    assert driver.ctxGetCurrent() == caller_context


def test_reloading_leaks_no_cuda_resources(device):
    for _ in range(3):
        backend = GpuBackend(lambda: StubEngine(device, MANIFEST), MANIFEST)
        backend.start_jobs(1, [make_job(make_part_frame())])
        backend.close()
        assert device.resource_counts["memory"] == 0
    del backend
    gc.collect()
    assert not any(device.resource_counts.values())


def test_engine_with_mismatched_shapes_raises_model_error(device):
    engine = StubEngine(device, make_stub_manifest(input_size=(64, 64)))
    with pytest.raises(ModelError, match="flawline build"):
        GpuBackend(lambda: engine, MANIFEST)
    assert engine.closed
