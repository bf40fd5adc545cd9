"""Compares the decode and NMS kernels with `flawline.tasks.detection.decode`."""

import numpy as np
import pytest

from flawline.manifest import Manifest
from flawline.tasks.detection.decode import MAX_CANDIDATES, Decoder
from flawline_kernels.ops.decode import DecodeBuffers, DecodeKernels, DecodeShape
from flawline_kernels.ops.result_buffer import get_result_buffer_size, read_result_header, view_detections

IMAGE_STATE_DTYPE = np.dtype([("sums", "u8", 4), ("result", "u8"), ("sequence", "i4"), ("counters", "u4", 3)])


def make_manifest(size=(96, 64), thresholds=(0.5, 0.3, 0.7), **overrides):
    classes = [str(index) for index in range(len(thresholds))]
    return Manifest(
        architecture="any", classes=classes, thresholds=thresholds, input_size=size, channels=1, **overrides
    )


def make_random_head(manifest, batch_size=1, mean=-2.0, seed=0, dtype=np.float16):
    rng, anchor_count = np.random.default_rng(seed), len(Decoder(manifest).anchors)
    box_logits = rng.normal(1, 1, (batch_size, anchor_count, 4 * manifest.box_bins))
    class_logits = rng.normal(mean, 1.5, (batch_size, anchor_count, len(manifest.classes)))
    return box_logits.astype(dtype), class_logits.astype(dtype)


def run_decode(device, manifest, box_logits, class_logits, unused_indices=()):
    decoder, batch_size = Decoder(manifest), len(box_logits)
    shape = DecodeShape(*class_logits.shape, manifest.box_bins, manifest.max_detections, manifest.iou_threshold)
    result_bytes = get_result_buffer_size(manifest.max_detections)
    result_pointers = [device.copy_to_device(np.zeros(result_bytes, np.uint8)) for _ in range(batch_size)]
    image_states = np.zeros(batch_size, IMAGE_STATE_DTYPE)
    for image_index in set(range(batch_size)) - set(unused_indices):
        image_states[image_index] = ((1, 2, 3, 4), result_pointers[image_index], 100 + image_index, 0)
    workspace = np.full(shape.workspace_bytes, 0xCD, np.uint8)
    arrays = box_logits, class_logits, decoder.anchors, decoder.logit_thresholds, image_states, workspace
    buffers = DecodeBuffers(*map(device.copy_to_device, arrays))
    DecodeKernels(box_logits.dtype, shape)(buffers, 0)
    state_bytes = device.copy_to_host(buffers.image_states, (image_states.nbytes,), np.uint8)
    assert not state_bytes.any(), "the image states were not zeroed for the next pass"
    contents = [device.copy_to_host(pointer, (result_bytes,), np.uint8).data for pointer in result_pointers]
    return [
        (header := read_result_header(content, 0), view_detections(content, 0, header.detection_count))
        for content in contents
    ]


def compare_with_reference(device, manifest, box_logits, class_logits):
    results = run_decode(device, manifest, box_logits, class_logits)
    for image_index, (header, detections) in enumerate(results):
        expected = Decoder(manifest)(box_logits[image_index], class_logits[image_index])
        assert header == (1, 2, 3, 4, 0, 100 + image_index, len(expected.boxes), expected.overflow, True)
        np.testing.assert_array_equal(detections["class_id"], expected.class_ids)
        np.testing.assert_allclose(detections["score"], expected.scores, atol=1e-6)
        np.testing.assert_allclose(detections["box"], expected.boxes, atol=1e-3)
    return results[0][0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("bin_count", "iou_threshold"), [(16, 0.5), (16, 1), (5, 0.2), (1, 0.7)])
def test_random_heads_match_the_reference(device, dtype, bin_count, iou_threshold):
    manifest = make_manifest(box_bins=bin_count, iou_threshold=iou_threshold)
    head = make_random_head(manifest, batch_size=3, seed=bin_count, dtype=dtype)
    assert compare_with_reference(device, manifest, *head).detection_count > 5


def test_logits_below_threshold_produce_no_detections(device):
    assert (
        compare_with_reference(device, make_manifest(), *make_random_head(make_manifest(), mean=-20)).detection_count
        == 0
    )


def test_ties_select_the_lower_anchor_and_class_index(device):
    manifest = make_manifest(thresholds=(0.3, 0.3))
    box_logits, class_logits = make_random_head(manifest)
    class_logits = np.round(class_logits / 3)  # with both 0 and -0
    assert np.signbit(class_logits[class_logits == 0]).any()
    compare_with_reference(device, manifest, box_logits, class_logits)


@pytest.mark.parametrize(("candidate_count", "overflow"), [(7, False), (8, True)])
def test_exceeding_max_detections_sets_overflow(device, candidate_count, overflow):
    manifest = make_manifest(max_detections=7, iou_threshold=1)
    box_logits, class_logits = make_random_head(manifest, mean=-20)
    class_logits[0, :candidate_count, 0] = 1
    assert compare_with_reference(device, manifest, box_logits, class_logits).overflow == overflow


@pytest.mark.parametrize("excess_count", [0, 1, 900])
def test_exceeding_max_candidates_keeps_the_top_scores_and_sets_overflow(device, excess_count):
    manifest = make_manifest((512, 512), thresholds=(0.5,), iou_threshold=0.01)
    box_logits, class_logits = make_random_head(manifest, mean=9)
    class_logits[0, MAX_CANDIDATES + excess_count :] = -9
    assert compare_with_reference(device, manifest, box_logits, class_logits).overflow == bool(excess_count)


def test_nms_suppresses_small_duplicates_at_large_coordinates(device):
    manifest = make_manifest((3584, 32), thresholds=(0.5,) * 80, box_bins=1)
    box_logits, class_logits = make_random_head(manifest, mean=-20)
    box_logits[0, 437:439] = np.array([[0, 3, 6, 3], [7.5, 3, -1.5, 3]]) / 8
    class_logits[0, 437:439, 79] = 2, 1
    assert compare_with_reference(device, manifest, box_logits, class_logits).detection_count == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_class_logit_flags_only_its_image(device, value):
    box_logits, class_logits = make_random_head(make_manifest(), batch_size=2)
    class_logits[1, -1, -1] = value
    results = run_decode(device, make_manifest(), box_logits, class_logits)
    assert [header.is_finite for header, _ in results] == [True, False]


def test_non_finite_box_is_flagged_only_for_a_candidate(device):
    box_logits, class_logits = make_random_head(make_manifest(), batch_size=2, mean=-20)
    box_logits[:, 5, 20] = np.nan
    class_logits[1, 5, 0] = 3
    results = run_decode(device, make_manifest(), box_logits, class_logits)
    assert [header.is_finite for header, _ in results] == [True, False]


def test_unused_batch_index_writes_no_result(device):
    results = run_decode(device, make_manifest(), *make_random_head(make_manifest(), batch_size=3), unused_indices=[1])
    assert [header.sequence for header, _ in results] == [100, 0, 102]


def test_score_and_iou_equal_to_their_thresholds_are_kept(device):
    manifest = make_manifest(thresholds=(0.5,), box_bins=1, iou_threshold=0.5)
    box_logits, class_logits = make_random_head(manifest, mean=-20)
    box_logits[0, :2], class_logits[0, :2] = [(0.5, 0.5, 1.5, 0.5), (0.5, 0.5, 0.5, 0.5)], 0
    assert compare_with_reference(device, manifest, box_logits, class_logits).detection_count == 2
