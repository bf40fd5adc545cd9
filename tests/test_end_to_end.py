"""From simulated parts to verdicts: `trained_bundle` is trained and exported by the product."""

import numpy as np

from flawline import Detector
from flawline.imaging.geometry import compute_box_ious
from flawline_train.data.augmentation.simulation import CLASSES, simulate_part


def test_trained_and_exported_model_detects_defects_on_unseen_parts(trained_bundle):
    rng = np.random.default_rng(99)
    with Detector(trained_bundle, device="cpu") as detector:
        assert list(detector.classes) == CLASSES
        assert [detector(simulate_part(rng, 0).pixels).verdict for _ in range(20)] == ["pass"] * 20
        for _ in range(20):
            part = simulate_part(rng, 1)
            result = detector(part.pixels)
            top_index = result.scores.argmax()
            assert result.verdict == "reject" and result.class_ids[top_index] == part.class_ids[0]
            assert compute_box_ious(result.boxes[top_index : top_index + 1], part.boxes).item() > 0.5
