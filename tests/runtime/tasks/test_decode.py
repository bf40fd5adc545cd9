import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.imaging.geometry import compute_box_ious
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import MAX_CANDIDATES, Decoder, apply_batched_nms, build_anchor_grid, decode_boxes


def make_decoder(thresholds, size=(32, 32), **overrides):
    classes = [f"class {index}" for index in range(len(thresholds))]
    settings = {"strides": (8,), "box_bins": 1, "classes": classes, "thresholds": thresholds} | overrides
    decoder = Decoder(Manifest(architecture="stub", input_size=size, channels=1, **settings))
    anchor_count = len(decoder.anchors)
    return decoder, np.full((anchor_count, 4), 0.5, np.float32), np.full((anchor_count, len(classes)), -9, np.float32)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 120), st.floats(0.05, 1), st.integers(1, 130), st.integers(0, 2**32 - 1))
def test_nms_matches_the_greedy_per_class_reference(box_count, threshold, max_detections, seed):
    rng = np.random.default_rng(seed)
    origins = rng.integers(0, 30, (box_count, 2))
    boxes = np.hstack([origins, origins + rng.integers(0, 20, (box_count, 2))]).astype(np.float32)
    class_ids, ious, expected = rng.integers(3, size=box_count), compute_box_ious(boxes, boxes), []
    for index in range(box_count):
        if not any(
            class_ids[kept_index] == class_ids[index] and ious[kept_index, index] > threshold for kept_index in expected
        ):
            expected.append(index)
    assert apply_batched_nms(boxes, class_ids, threshold, max_detections) == expected[:max_detections]


def test_anchors_are_ordered_by_level_then_row_major():
    stride_8_anchors = [[x, y, 8] for y in (4, 12) for x in (4, 12, 20, 28)]
    assert build_anchor_grid((32, 16), (8, 16)).tolist() == [*stride_8_anchors, [8, 8, 16], [24, 8, 16]]


def test_a_distance_is_the_mean_of_its_bins():
    logits = np.full((4, 16), -500, np.float32)
    logits[[0, 1, 2, 2, 3], [0, 1, 2, 3, 15]] = 500
    assert decode_boxes(logits.reshape(1, 64), np.float32([[100, 200, 8]]), 16).tolist() == [[100, 192, 120, 320]]


def test_a_class_below_its_own_threshold_does_not_hide_one_above():
    decoder, box_logits, class_logits = make_decoder([0.9, 0.2])
    class_logits[[5, 6, 7]] = (1, -1), (1, -2), (3, 0)
    detections = decoder(box_logits, class_logits)
    assert detections.class_ids.tolist() == [0, 1]
    assert detections.boxes.tolist() == [[24, 8, 32, 16], [8, 8, 16, 16]]
    assert detections.scores == pytest.approx([0.953, 0.269], abs=1e-3)


def test_half_precision_leaves_no_duplicates_far_from_the_origin():
    decoder, box_logits, class_logits = make_decoder([0.5] * 80, (3584, 32))
    box_logits[[437, 438]] = (0.375, 0.375, 0.375, 0.375), (1.25, 0.375, -0.5, 0.375)
    class_logits[[437, 438], 79] = 2, 1
    detections = decoder(box_logits.astype(np.float16), class_logits.astype(np.float16))
    assert detections.boxes.tolist() == [[3497, 1, 3503, 7]]


@pytest.mark.parametrize(("box_count", "overflow"), [(5, False), (6, True)])
def test_overflow_starts_above_max_detections(box_count, overflow):
    decoder, box_logits, class_logits = make_decoder([0.5], max_detections=5)
    class_logits[:box_count] = 1
    detections = decoder(box_logits, class_logits)
    assert (len(detections.boxes), detections.overflow) == (5, overflow)


def test_exceeding_max_candidates_is_an_overflow():
    decoder, box_logits, class_logits = make_decoder([0.5], (640, 640))
    class_logits[: MAX_CANDIDATES + 1] = 1
    detections = decoder(box_logits * 2000, class_logits)
    assert (len(detections.boxes), detections.overflow) == (1, True)


def test_score_equal_to_its_threshold_is_a_detection():
    decoder, box_logits, class_logits = make_decoder([0.5])
    class_logits[[3, 9], 0] = 0, -1e-6
    assert decoder(box_logits, class_logits).scores.tolist() == [0.5]
