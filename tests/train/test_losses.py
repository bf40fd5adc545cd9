import math

import numpy as np
import pytest
import torch

from flawline.tasks.detection import decode
from flawline_train.losses.assign import Targets, assign_anchors
from flawline_train.losses.boxes import BOX_LOSSES
from flawline_train.losses.detection import DetectionLoss, compute_distance_loss, decode_boxes

# 4x2 and 4x6 boxes with a 2x1 intersection: IoU 2/30, centers (2, 1) and (4, 4), enclosing box 6x7.
PREDICTED, TARGET = torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[2.0, 1, 6, 7]])
IOU = 2 / 30
DIOU = 1 - IOU + 13 / 85
ASPECT = 4 / math.pi**2 * (math.atan(4 / 6) - math.atan(4 / 2)) ** 2
EIOU = DIOU + 0 / 36 + 16 / 49
EXPECTED_LOSSES = {
    "iou": 1 - IOU,
    "diou": DIOU,
    "ciou": DIOU + ASPECT**2 / (1 - IOU + ASPECT),
    "eiou": EIOU,
    "focal-eiou": IOU**0.5 * EIOU,
    "alpha-iou": 1 - IOU**3,
    "nwd": 1 - math.exp(-math.sqrt(2**2 + 3**2 + 0**2 + 2**2) / 10),
}
ANCHORS = torch.from_numpy(decode.build_anchor_grid((64, 64), (8, 16, 32)))
BIN_STEPS = torch.arange(16.0)


def make_targets(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Targets(table[:, 0].long(), table[:, 1].long(), table[:, 2:])


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_box_loss_matches_equation(name):
    assert BOX_LOSSES[name](PREDICTED, TARGET, 10).item() == pytest.approx(EXPECTED_LOSSES[name], abs=1e-6)


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_box_loss_is_zero_at_target_and_has_finite_gradient(name):
    predicted = torch.tensor([[2.0, 1, 6, 7], [50, 50, 60, 60], [3, 3, 3, 3], [5, 5, 3, 3]], requires_grad=True)
    losses = BOX_LOSSES[name](predicted, TARGET.expand(4, 4), 10)
    losses.sum().backward()
    assert losses[0].item() == pytest.approx(0, abs=1e-6)
    assert predicted.grad.isfinite().all()
    assert BOX_LOSSES[name](TARGET[:0], TARGET[:0], 10).shape == (0,)


def test_focal_weight_is_detached():
    predicted = PREDICTED.clone().requires_grad_()
    focal_gradient, eiou_gradient = (
        torch.autograd.grad(BOX_LOSSES[name](predicted, TARGET, 10), predicted)[0] for name in ("focal-eiou", "eiou")
    )
    torch.testing.assert_close(focal_gradient, eiou_gradient * IOU**0.5)


def test_distance_loss_interpolates_between_adjacent_bins():
    logits = torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
    log_probs = logits.reshape(4, 16).log_softmax(1)
    left_edge = 0.75 * log_probs[0, 2] + 0.25 * log_probs[0, 3]
    expected = -(left_edge + log_probs[1, 0] + log_probs[2, 7] + log_probs[3, 15]) / 4
    actual = compute_distance_loss(logits, torch.tensor([[2.25, 0, 7, 40]]), BIN_STEPS)
    assert actual.item() == pytest.approx(expected.item())


@pytest.mark.parametrize("bin_count", [1, 16])
def test_box_decoding_matches_runtime(bin_count):
    logits = np.random.default_rng(0).normal(0, 3, (len(ANCHORS), 4 * bin_count)).astype(np.float32)
    actual = decode_boxes(torch.from_numpy(logits), ANCHORS, BIN_STEPS[:bin_count])
    np.testing.assert_allclose(actual, decode.decode_boxes(logits, ANCHORS.numpy(), bin_count), atol=1e-3)


def test_thin_box_between_anchors_is_assigned():
    boxes = decode_boxes(torch.ones(1, len(ANCHORS), 4), ANCHORS, BIN_STEPS[:1])
    matches = assign_anchors(boxes, torch.zeros(1, len(ANCHORS), 1), ANCHORS, make_targets([0, 0, 6, 10, 7, 50]))
    assert len(matches.anchors) and (matches.quality > 0).all()


def test_anchor_is_assigned_to_highest_iou_target_per_image():
    small_box, large_box = [10, 10, 30, 30], [4, 4, 40, 40]
    boxes = torch.tensor(small_box, dtype=torch.float32).expand(2, len(ANCHORS), 4)
    matches = assign_anchors(
        boxes,
        torch.zeros(2, len(ANCHORS), 1),
        ANCHORS,
        make_targets([0, 0, *large_box], [0, 0, *small_box], [1, 0, *large_box]),
    )
    large_anchors, small_anchors, second_image_anchors = (
        set(matches.anchors[matches.targets == index].tolist()) for index in range(3)
    )
    assert small_anchors and not small_anchors & large_anchors
    assert second_image_anchors == large_anchors | small_anchors
    assert matches.quality[matches.targets == 1].max().item() == pytest.approx(1)


def test_batch_without_targets_has_only_class_loss():
    terms = DetectionLoss("ciou", 10, BIN_STEPS)(torch.zeros(2, 84, 64), torch.zeros(2, 84, 3), ANCHORS, make_targets())
    assert terms.tolist() == pytest.approx([0, 2 * 84 * 3 * math.log(2), 0])


def test_assignment_uses_target_class_scores_and_caps_quality_at_iou():
    boxes, logits = torch.tensor([0.0, 0, 64, 48]).expand(1, len(ANCHORS), 4), torch.zeros(1, len(ANCHORS), 2)
    logits[0, :10, 0] = logits[0, 30:40, 1] = 3
    matches = assign_anchors(boxes, logits, ANCHORS, make_targets([0, 1, 0, 0, 64, 64]))
    assert sorted(matches.anchors.tolist()) == list(range(30, 40))
    assert matches.quality.tolist() == pytest.approx([0.75] * 10)


def test_loss_terms_are_weighted_by_match_quality_and_term_weights():
    generator = torch.Generator().manual_seed(0)
    box_logits = torch.randn(2, len(ANCHORS), 64, generator=generator) - BIN_STEPS.repeat(4) / 2
    class_logits = torch.randn(2, len(ANCHORS), 3, generator=generator)
    targets = make_targets([0, 2, 4, 6, 30, 28], [1, 1, 2, 8, 60, 62])
    boxes = decode_boxes(box_logits, ANCHORS, BIN_STEPS)
    matches = assign_anchors(boxes, class_logits, ANCHORS, targets)
    assert len(ANCHORS[matches.anchors, 2].unique()) > 1

    box_loss, distance_loss, target_scores = 0, 0, torch.zeros_like(class_logits)
    for target, anchor, quality in zip(*matches, strict=True):
        (image, class_id, target_box), (x, y, stride) = (field[target] for field in targets), ANCHORS[anchor]
        target_scores[image, anchor, class_id] = quality
        box_loss += quality * BOX_LOSSES["ciou"](boxes[image, anchor], target_box, 10)
        distances = torch.stack([x - target_box[0], y - target_box[1], target_box[2] - x, target_box[3] - y]) / stride
        distance_loss += quality * compute_distance_loss(box_logits[image, anchor], distances, BIN_STEPS)
    scores = class_logits.sigmoid()
    cross_entropy = -(target_scores * scores.log() + (1 - target_scores) * (1 - scores).log()).sum()
    expected = torch.stack([7.5 * box_loss, cross_entropy, 1.5 * distance_loss]) / matches.quality.sum()
    torch.testing.assert_close(
        DetectionLoss("ciou", 10, BIN_STEPS)(box_logits, class_logits, ANCHORS, targets), expected
    )
