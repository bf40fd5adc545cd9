"""Frames that are already on the GPU. Each is still being written when the detector receives it."""

import numpy as np
import pytest
from cupy.cuda import driver, runtime

from flawline.errors import FrameError
from flawline.imaging.pixel_formats import RawFrame
from support.stub_engine import (
    CupyArray,
    DLPackArray,
    InterfaceArray,
    get_speck_boxes,
    make_part_frame,
    make_stub_manifest,
)

ARRAY_CLASSES = [DLPackArray, CupyArray, InterfaceArray]


@pytest.fixture
def stream(device):
    runtime.setDevice(0)
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


@pytest.mark.parametrize("array_class", ARRAY_CLASSES)
def test_gpu_array_is_read_after_its_producer_without_a_copy(device, stream, detector_factory, array_class):
    detector = detector_factory()
    device.copies.clear(), device.call_counts.clear()
    results = detector.stream(array_class(device, make_part_frame((x, 3)), stream) for x in range(5))
    assert [result.boxes.tolist() for result in results] == [get_speck_boxes((x, 3)) for x in range(5)]
    assert (device.copies, device.call_counts["streamSynchronize"], device.resource_counts["events"]) == ([], 5, 0)


@pytest.mark.parametrize("array_class", ARRAY_CLASSES)
def test_reads_pitched_flipped_16_bit_array(device, stream, detector_factory, array_class):
    frame = np.pad(make_part_frame((6, 0)).astype(np.uint16) * 16, ((0, 0), (3, 9)))[::-1]
    array = array_class(device, frame, stream, lambda base_array: base_array[::-1, 3:67])
    assert detector_factory(make_stub_manifest(bit_depth=12))(array).boxes.tolist() == get_speck_boxes((6, 0))


def test_raw_buffer_must_be_contiguous(device, stream, detector_factory):
    detector, pixels = detector_factory(), np.pad(make_part_frame((2, 2)).astype(np.uint16) * 4, ((0, 0), (0, 4)))
    array = DLPackArray(device, pixels.view(np.uint8).ravel(), stream)
    assert detector(RawFrame(array, 64, 32, "Mono10", 136)).boxes.tolist() == get_speck_boxes((2, 2))
    with pytest.raises(FrameError, match="contiguous"):
        detector(RawFrame(DLPackArray(device, pixels, stream, np.transpose), 64, 32, "Mono10", 136))


@pytest.mark.parametrize("has_own_context", [False, True], ids=["autoprimaryctx", "autoinit"])
def test_pycuda_array_is_read_and_its_context_stays_current(device, stream, detector_factory, has_own_context):
    if has_own_context:
        driver.ctxSetCurrent(device.create_context())
    caller_context = driver.ctxGetCurrent()
    detector = detector_factory()
    array = InterfaceArray(device, make_part_frame((3, 3)), runtime.streamCreateWithFlags(runtime.streamDefault))
    array.exports_stream = False
    assert detector.submit(array).result().boxes.tolist() == get_speck_boxes((3, 3))
    assert driver.ctxGetCurrent() == caller_context


def test_context_created_after_the_detector_raises_frame_error(device, stream, detector_factory):
    detector = detector_factory()
    driver.ctxSetCurrent(device.create_context())
    with pytest.raises(FrameError, match="autoprimaryctx"):
        detector(InterfaceArray(device, make_part_frame(), runtime.streamLegacy))
    assert detector(make_part_frame()).verdict == "pass"


@pytest.mark.parametrize("array_class", ARRAY_CLASSES)
def test_array_on_another_gpu_raises_frame_error(device, stream, detector_factory, array_class):
    detector = detector_factory(device_index=1)
    with pytest.raises(FrameError, match="on cuda:0, but the detector is on cuda:1"):
        detector(array_class(device, make_part_frame(), stream))
    assert detector(make_part_frame()).verdict == "pass"


@pytest.mark.parametrize("array_class", ARRAY_CLASSES)
def test_error_names_the_invalid_dtype_or_shape(device, stream, detector_factory, array_class):
    detector = detector_factory()
    with pytest.raises(FrameError, match="float32"):
        detector(array_class(device, make_part_frame().astype(np.float32), stream))
    with pytest.raises(FrameError, match=r"\(3, 32, 64\)"):
        detector(array_class(device, np.stack([make_part_frame()] * 3), stream))
