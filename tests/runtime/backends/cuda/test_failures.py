"""No GPU failure results in a pass verdict."""

import gc

import numpy as np
import pytest
from cupy.cuda import runtime

from flawline.errors import BackendError
from support.emulation.device import ILLEGAL_ADDRESS, OUT_OF_MEMORY
from support.stub_engine import DLPackArray, compute_stub_logits, make_part_frame


def raise_plugin_error(stream):
    raise BackendError("the plugin raised")


def synchronize_stream(stream):
    runtime.streamSynchronize(stream)


def make_capture_hook(device, action):
    """Return a `configure_engine` function that makes the engine call `action(stream)` during graph capture."""

    def configure_engine(engine):
        engine.before_enqueue = lambda stream: device.is_capturing and action(stream)

    return configure_engine


def test_crash_faults_frames_in_flight_and_disables_the_detector(device, detector_factory, caplog):
    detector = detector_factory()
    assert detector(make_part_frame()).verdict == "pass"
    detector.engine.before_run = device.trigger_fault
    results = detector.batch([make_part_frame()] * 3)
    assert [result.verdict for result in results] == ["fault"] * 3
    assert "cudaErrorIllegalAddress" in results[0].reason
    assert "cudaErrorIllegalAddress" in caplog.text
    with pytest.raises(BackendError, match="restart"):
        detector(make_part_frame())
    detector.close()
    assert detector.engine.closed


@pytest.mark.parametrize("function_name", ["memcpyAsync", "graphLaunch", "streamSynchronize"])
def test_failed_cuda_call_is_a_fault(device, detector_factory, function_name):
    detector = detector_factory()
    assert detector(make_part_frame()).verdict == "pass"
    device.injected_errors[function_name] = ILLEGAL_ADDRESS
    assert detector(make_part_frame((1, 1))).verdict == "fault"
    assert detector.failure


def test_crash_in_another_library_faults_a_gpu_frame(device, detector_factory):
    detector = detector_factory()
    runtime.setDevice(0)
    array = DLPackArray(device, make_part_frame(), runtime.streamLegacy)
    device.trigger_fault()
    assert detector(array).verdict == "fault"


def test_skipped_graph_launch_does_not_repeat_the_previous_result(monkeypatch, detector_factory):
    detector = detector_factory()
    assert detector(make_part_frame()).verdict == "pass"
    monkeypatch.setattr(runtime, "graphLaunch", lambda graph, stream: None)
    result = detector(make_part_frame((1, 1)))
    assert (result.verdict, "previous frame" in result.reason) == ("fault", True)


def test_unwritten_network_output_does_not_repeat_the_previous_result(detector_factory):
    detector = detector_factory()
    assert detector(make_part_frame()).verdict == "pass"
    detector.engine.before_run = lambda: True
    assert detector(make_part_frame((1, 1))).verdict == "fault"


def test_an_overflow_in_fp16_is_a_fault_for_that_frame(detector_factory):
    detector = detector_factory()
    detector.engine.compute_logits = lambda image: (compute_stub_logits(image)[0], np.full((32, 1), -np.inf))
    assert detector(make_part_frame((1, 1))).verdict == "fault"
    detector.engine.compute_logits = compute_stub_logits
    assert detector(make_part_frame((1, 1))).verdict == "reject"


@pytest.mark.parametrize("action", [raise_plugin_error, synchronize_stream], ids=["raises", "synchronizes"])
def test_failed_capture_is_logged_and_falls_back_to_direct_launches(device, detector_factory, caplog, action):
    detector = detector_factory(configure_engine=make_capture_hook(device, action))
    assert "graph capture failed" in caplog.text
    frames = [make_part_frame(), make_part_frame((1, 1))] * 3
    assert [result.verdict for result in detector.stream(frames)] == ["pass", "reject"] * 3
    assert not device.call_counts["graphLaunch"] + device.resource_counts["graphs"]
    detector.engine.before_enqueue = raise_plugin_error
    assert "the plugin raised" in detector(make_part_frame()).reason


def test_unreachable_cuda_memory_does_not_invalidate_a_capture(device, detector_factory, caplog):
    buffers = [detector_factory().lend((32, 64))]

    def create_reference_cycle(stream):
        cycle = [buffers.pop()] if buffers else []
        cycle.append(cycle)
        del cycle
        return not [[] for _ in range(10 * gc.get_threshold()[0])]  # enough allocations to trigger a collection

    detector = detector_factory(configure_engine=make_capture_hook(device, create_reference_cycle))
    assert "graph capture failed" not in caplog.text and gc.isenabled()
    assert detector(make_part_frame((1, 1))).verdict == "reject"


@pytest.mark.parametrize("failure_mode", ["enqueue", "memory"])
def test_failed_load_leaks_no_cuda_resources(device, detector_factory, failure_mode):
    engines = []

    def configure_engine(engine):
        def fail_in_second_slot(stream):
            if engine.executor_count == 2:
                raise_plugin_error(stream) if failure_mode == "enqueue" else device.injected_errors.update(
                    malloc=OUT_OF_MEMORY
                )

        engines.append(engine)
        engine.before_enqueue = fail_in_second_slot

    with pytest.raises(BackendError, match="plugin raised" if failure_mode == "enqueue" else "out of memory"):
        detector_factory(configure_engine=configure_engine)
    assert engines[0].closed
    gc.collect()
    assert not any(device.resource_counts.values())
