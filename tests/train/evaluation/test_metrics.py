from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from flawline.manifest import Manifest
from flawline.tasks.detection.decode import Detections
from flawline_train.data.dataset import Sample
from flawline_train.evaluation.bootstrap import WeightedScores, compute_score_intervals
from flawline_train.evaluation.metrics import score_detections
from flawline_train.evaluation.report import compute_confusion_matrix

MANIFEST = Manifest(architecture="x", classes=["a", "b"], input_size=(64, 64), channels=1, thresholds=[0.5, 0.3])
BOX_A, BOX_B = (0, 0, 10, 10), (30, 30, 50, 50)


def make_image(labels=(), detections=(), part=""):
    """`labels` are (box, class), and `detections` are (box, score, class)."""
    detections = sorted(detections, key=lambda row: -row[1])
    boxes, detected_boxes = (np.array([row[0] for row in rows], "f4").reshape(-1, 4) for rows in (labels, detections))
    class_ids, detected_class_ids = (np.array([row[-1] for row in rows], "i4") for rows in (labels, detections))
    scores = np.array([row[1] for row in detections], "f4")
    return Sample(Path("x"), (64, 64), boxes, class_ids, part), Detections(detected_boxes, scores, detected_class_ids)


def make_random_images(seed, count):
    rng, images = np.random.default_rng(seed), []
    for index in range(count):
        corners = rng.uniform(0, 40, (rng.integers(4), 2))
        labels = [((*corner, *corner + 20), rng.integers(2)) for corner in corners]
        detections = [
            (box + rng.normal(0, 2, 4), rng.random(), class_id if rng.random() < 0.8 else 1 - class_id)
            for box, class_id in labels * 2
        ]
        images.append(make_image(labels, detections, str(index)))
    return zip(*images, strict=True)


def test_scores_match_hand_computed_values():
    samples, detections = zip(
        make_image([(BOX_A, 0)], [(BOX_A, 0.9, 0)]),
        make_image([(BOX_A, 0)], [(BOX_A, 0.4, 0)]),  # escapes
        make_image([(BOX_A, 1)], [(BOX_A, 0.6, 0)]),  # wrong class, but still a reject
        make_image([], [(BOX_B, 0.35, 1)]),  # overkill
        make_image(),
        strict=True,
    )
    scores = score_detections(samples, detections, MANIFEST)
    assert (scores.precision, scores.recall, scores.f1, scores.escape_rate) == pytest.approx([1 / 3] * 4)
    assert (scores.overkill_rate, scores.escapes_at_10_overkill) == (0.5, pytest.approx(1 / 3))
    assert scores.per_class["a"].map50 == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert scores.map50 == pytest.approx(scores.per_class["a"].map50 / 2)
    assert compute_confusion_matrix(samples, detections, 2).tolist() == [[2, 0, 0], [1, 0, 0], [0, 1, 0]]


def test_rates_without_images_are_none():
    all_defective, all_good = (
        score_detections(*zip(make_image(labels), strict=True), MANIFEST) for labels in ([(BOX_A, 0)], [])
    )
    assert (all_defective.map50, all_defective.escape_rate, all_defective.overkill_rate) == (0, 1, None)
    assert (all_good.escape_rate, all_good.overkill_rate, all_good.escapes_at_10_overkill) == (None, 0, None)


@pytest.mark.parametrize("seed", range(4))
def test_weighted_scores_match_coco_on_repeated_images(seed):
    samples, detections = make_random_images(seed, 30)
    draw_counts = np.random.default_rng(seed).integers(0, 3, 30)
    drawn_indices = np.repeat(np.arange(30), draw_counts)
    expected = score_detections(
        [samples[index] for index in drawn_indices], [detections[index] for index in drawn_indices], MANIFEST
    )
    for key, (value,) in WeightedScores(samples, detections, MANIFEST)(draw_counts[None].astype("f4")).items():
        assert value == pytest.approx(getattr(expected, key), abs=1e-6)


def test_interval_narrows_with_more_parts_but_not_repeated_images():
    samples, detections = make_random_images(0, 30)
    low, high = compute_score_intervals(samples, detections, MANIFEST)["map50"]
    assert low < score_detections(samples, detections, MANIFEST).map50 < high
    assert compute_score_intervals(samples * 4, detections * 4, MANIFEST)["map50"] == pytest.approx((low, high))
    distinct_parts = [replace(sample, part=str(index)) for index, sample in enumerate(samples * 4)]
    assert np.diff(compute_score_intervals(distinct_parts, detections * 4, MANIFEST)["map50"]) < 0.65 * (high - low)


def test_escapes_at_10_overkill_allows_two_of_twenty_good_rejects():
    good_images = [make_image([], [(BOX_B, 0.9 - 0.04 * rank, 0)]) for rank in range(20)]
    defective_images = [make_image([(BOX_A, 0)], [(BOX_A, box_score, 0)]) for box_score in (0.84, 0.8, 0.76, 0.5)]
    assert score_detections(*zip(*good_images, *defective_images, strict=True), MANIFEST).escapes_at_10_overkill == 0.75


def test_rejected_mask_determines_escape_and_overkill_rates():
    samples, detections = zip(make_image([(BOX_A, 0)], [(BOX_A, 0.9, 0)]), make_image(), strict=True)
    default_scores = score_detections(samples, detections, MANIFEST)
    assert (default_scores.escape_rate, default_scores.overkill_rate) == (0, 0)
    actual = score_detections(samples, detections, MANIFEST, rejected=np.array([False, True]))
    assert actual == replace(default_scores, escape_rate=1, overkill_rate=1)
