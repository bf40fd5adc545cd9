import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flawline import Detector
from flawline.errors import FrameError
from flawline.imaging.geometry import compute_box_ious
from flawline.imaging.windows import TILE_OVERLAP, build_tile_grid, plan_windows
from flawline.manifest import FrameProfile
from flawline.tasks.detection.decode import Detections
from flawline.tasks.detection.tile_merge import merge_windows
from support.stub_model import get_box_centres, make_plate_frame, map_boxes_to_input

property_settings = settings(max_examples=80, deadline=None, derandomize=True)
FRAME_SIZE = (260, 180)


def make_profile(**overrides):
    values = {"width": (128, 128), "height": (128, 128), "brightness": (0.3, 0.5), "contrast": (0, 1), "scale": 0.5}
    return FrameProfile(**values | overrides)


def merge_ideal_detections(defects, class_ids=None, scale=1):
    """Simulate an exact network, which detects each defect clipped to each tile, and merge its detections."""
    windows, detections = build_tile_grid(FRAME_SIZE, (96, 96), scale), []
    class_ids = np.int32(class_ids or [0] * len(defects))
    for index, window in enumerate(windows):
        clipped_boxes = np.float32(defects).clip(window.box[:2] * 2, window.box[2:] * 2) - window.box[:2] * 2
        is_visible = (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1)
        scores = np.full(is_visible.sum(), 0.5 + index / 1000, np.float32)
        detections.append(
            Detections(map_boxes_to_input(window.letterbox, clipped_boxes[is_visible]), scores, class_ids[is_visible])
        )
    return merge_windows(windows, detections)


@property_settings
@given(st.tuples(st.integers(24, 700), st.integers(24, 700)), st.floats(0.3, 2))
def test_tiles_cover_the_frame_at_the_requested_scale(frame, scale):
    windows, coverage_mask = build_tile_grid(frame, (96, 64), scale), np.zeros(frame[::-1], bool)
    letterbox = windows[0].letterbox
    for window in windows:
        assert window.crop_pixels(coverage_mask).shape == letterbox.frame_size[::-1]
        window.crop_pixels(coverage_mask)[:] = True
    assert coverage_mask.all()
    assert letterbox.scale == pytest.approx((scale, scale), rel=0.08)
    for offsets, length in zip(
        zip(*(window.box[:2] for window in windows), strict=True), letterbox.frame_size, strict=True
    ):
        assert (np.diff(sorted(set(offsets))) <= length * (1 - TILE_OVERLAP) + 1).all()
    assert coverage_mask.size * 4 >= len(windows) * letterbox.frame_size[0] * letterbox.frame_size[1]


@property_settings
@given(st.integers(0, 250), st.integers(0, 170), st.integers(2, 260), st.integers(2, 180), st.sampled_from([0.7, 1, 2]))
@example(70, 60, 40, 40, 1)
@example(5, 20, 240, 3, 1)
def test_one_defect_anywhere_is_one_detection(left, top, width, height, scale):
    box = [left, top, min(left + width, FRAME_SIZE[0]), min(top + height, FRAME_SIZE[1])]
    np.testing.assert_allclose(merge_ideal_detections([box], scale=scale).boxes, [box], atol=0.01)


@property_settings
@given(st.integers(0, 200), st.integers(0, 150), st.integers(3, 25))
def test_adjacent_boxes_and_different_classes_are_not_merged(left, top, length):
    box, adjacent_box = ([x, top, x + length, top + length] for x in (left, left + length + 1))
    detections = merge_ideal_detections([box, adjacent_box, box], [0, 0, 1])
    assert sorted(detections.class_ids) == [0, 0, 1]
    assert (np.diff(detections.scores) <= 0).all()


def test_a_diagonal_scratch_is_one_detection():
    scratch = np.zeros(FRAME_SIZE[::-1], np.uint8)
    cv2.line(scratch, (10, 20), (250, 160), 1, 2)
    windows, detections = build_tile_grid(FRAME_SIZE, (96, 96), 1), []
    for window in windows:
        x, y, width, height = cv2.boundingRect(window.crop_pixels(scratch))
        boxes = np.float32([[x, y, x + width, y + height]][: bool(width)]).reshape(-1, 4)
        detections.append(Detections(boxes, np.ones(len(boxes), np.float32), np.zeros(len(boxes), np.int32)))
    assert merge_windows(windows, detections).boxes.tolist() == [[9, 19, 252, 162]]


def test_oversized_frame_raises_unless_fit_is_specified(detector_factory):
    frame = make_plate_frame((604, 476), size=(640, 480))
    with pytest.raises(FrameError, match=r'640x480.*fit="tile".*fit="resize"'):
        detector_factory()(frame)
    assert get_box_centres(detector_factory("tile")(frame)) == [(604, 476)]
    frame = make_plate_frame(size=(640, 480))
    frame[170:230, 330:390] = 255
    assert get_box_centres(detector_factory("resize")(frame)) == [(360, 200)]


def test_blank_frame_is_a_fault_but_blank_tiles_are_not(detector_factory):
    detector, frame = detector_factory("tile"), np.full((200, 300), 100, np.uint8)
    assert detector(frame).verdict == "fault"
    frame[150:170, 250:270] = 60
    assert detector(frame).verdict == "pass"


def test_an_overflow_in_one_tile_is_a_fault(detector_factory):
    frame = make_plate_frame((260, 196), (276, 196), (292, 196), size=(304, 200))
    assert detector_factory("tile", max_detections=2)(frame).verdict == "fault"


def test_default_fit_matches_training(bundle):
    full_frame_manifest = bundle.manifest.model_copy(update={"training_frames": make_profile()})
    tiled_manifest = bundle.manifest.model_copy(update={"training_frames": make_profile(tiled=True)})
    assert len(plan_windows((256, 256), full_frame_manifest)) == 1
    with pytest.raises(FrameError, match="up to 128x128"):
        plan_windows((300, 256), full_frame_manifest)
    assert plan_windows((300, 256), tiled_manifest) == plan_windows((300, 256), full_frame_manifest, "tile")
    assert plan_windows((300, 256), tiled_manifest)[0].box == (0, 0, 128, 128)


def test_trained_model_detects_each_defect_of_a_large_frame_once(trained_bundle):
    rng = np.random.default_rng(0)
    frame = rng.normal(125, 3, (333, 333)).astype(np.uint8)
    pit_centres = [(115, 115), (128, 218), (205, 102), (40, 290)]  # on four tiles' overlap, and on their edges
    for centre in pit_centres:
        cv2.circle(frame, centre, 6, 31, -1)
    with Detector(trained_bundle, "cpu", fit="tile") as detector:
        result = detector(frame)
    assert [detector.classes[index] for index in result.class_ids] == ["pit"] * 4
    assert (
        compute_box_ious(np.float32([(x - 6, y - 6, x + 7, y + 7) for x, y in pit_centres]), result.boxes).max(1) > 0.5
    ).all()


def test_merged_detection_has_the_maximum_fragment_score():
    max_score = 0.5 + (len(build_tile_grid(FRAME_SIZE, (96, 96), 1)) - 1) / 1000
    assert merge_ideal_detections([[0, 0, *FRAME_SIZE]]).scores == pytest.approx([max_score])


def test_touching_defects_in_a_tile_overlap_are_not_merged():
    defects = [[62, 10, 76, 24], [74, 10, 88, 24]]
    assert sorted(merge_ideal_detections(defects).boxes.tolist()) == defects
