import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flawline.errors import ConfigError
from flawline.imaging.geometry import Letterbox, compute_box_ious, compute_pad_value, parse_size
from support.stub_model import map_boxes_to_input

property_settings = settings(max_examples=60, deadline=None, derandomize=True)
frame_sizes = st.tuples(st.integers(24, 900), st.integers(24, 900))
input_sizes = st.tuples(st.integers(2, 12), st.integers(2, 12)).map(lambda steps: (32 * steps[0], 32 * steps[1]))
box_coordinates = st.tuples(*[st.integers(0, 20)] * 2, *[st.integers(0, 12)] * 2).map(
    lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3])
)


@property_settings
@given(frame_sizes, input_sizes)
def test_letterbox_fills_one_axis_keeps_the_aspect_ratio_and_pads_the_other(frame_size, input_size):
    letterbox = Letterbox.from_sizes(frame_size, input_size)
    pixels = letterbox.resize_and_pad(np.full(frame_size[::-1], 9, np.uint8), 255)
    rows, columns = np.nonzero(pixels == 9)
    content_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert pixels.shape == input_size[::-1]
    assert set(np.unique(pixels)) <= {9, compute_pad_value(255)}
    np.testing.assert_allclose(
        map_boxes_to_input(letterbox, np.array([[0, 0, *frame_size]]))[0], content_box, atol=1e-3
    )
    assert min(input_size[0] - letterbox.content_size[0], input_size[1] - letterbox.content_size[1]) == 0
    assert abs(letterbox.content_size[0] * frame_size[1] - letterbox.content_size[1] * frame_size[0]) <= max(frame_size)


@property_settings
@given(frame_sizes, input_sizes)
@example((1920, 1080), (640, 640))
@example((641, 479), (640, 640))
@example((4096, 128), (640, 640))
def test_pixel_and_box_transforms_agree(frame_size, input_size):
    """Each ramp value is the frame coordinate from which that input pixel was sampled."""
    letterbox = Letterbox.from_sizes(frame_size, input_size)
    ramps = np.dstack(np.meshgrid(*(np.arange(length, dtype=np.float32) + 0.5 for length in frame_size)))
    resized_ramps = letterbox.resize_and_pad(ramps, 255)
    for x in (letterbox.left, letterbox.left + letterbox.content_size[0] - 1):
        for y in (letterbox.top, letterbox.top + letterbox.content_size[1] - 1):
            centre = np.array([[x + 0.5, y + 0.5] * 2])
            np.testing.assert_allclose(letterbox.map_boxes_to_frame(centre)[0, :2], resized_ramps[y, x], atol=0.5)


@property_settings
@given(frame_sizes, input_sizes, box_coordinates)
def test_boxes_round_trip_and_are_clipped_to_the_frame(frame_size, input_size, box):
    letterbox, boxes = Letterbox.from_sizes(frame_size, input_size), np.array([box]) / 32 * (frame_size * 2)
    np.testing.assert_allclose(letterbox.map_boxes_to_frame(map_boxes_to_input(letterbox, boxes)), boxes, atol=0.01)
    assert letterbox.map_boxes_to_frame(np.array([[-9, -9, 9999, 9999]])).tolist() == [[0, 0, *frame_size]]


@property_settings
@given(box_coordinates, box_coordinates)
def test_box_iou_matches_mask_iou(first, second):
    masks = np.zeros((2, 32, 32), bool)
    for mask, (left, top, right, bottom) in zip(masks, (first, second), strict=True):
        mask[top:bottom, left:right] = True
    expected = masks.all(0).sum() / max(masks.any(0).sum(), 1)
    assert compute_box_ious(np.float32([first]), np.float32([second])).item() == pytest.approx(expected)


def test_parse_size_accepts_only_valid_formats():
    assert [parse_size(text) for text in ("640", "640x384", " 640 X 384 ")] == [(640, 640), (640, 384), (640, 384)]
    for text in ("", "0", "-32", "650", "640x", "640,384", "16384"):
        with pytest.raises(ConfigError, match="multiples of 32"):
            parse_size(text)
