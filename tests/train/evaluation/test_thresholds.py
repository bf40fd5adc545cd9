from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from flawline_train.evaluation.binomial_bounds import (
    compute_max_failures,
    compute_min_parts,
    compute_part_rates,
    compute_upper_bound,
)
from flawline_train.evaluation.thresholds import choose_thresholds

CURRENT_THRESHOLDS = [0.15] * 3


def simulate_scores(rng, defective_count, good_count):
    """Return critical scores for three classes with different means, and the mask of defective images."""
    defective = np.arange(defective_count + good_count) < defective_count
    logits = rng.normal((-4, -2, 0), 0.8, (len(defective), 3))
    logits[np.flatnonzero(defective), rng.integers(3, size=defective_count)] += rng.normal(3, 1, defective_count)
    return expit(logits), defective


def test_upper_bound_matches_exact_binomial_interval():
    for failure_count, part_count in [(0, 20), (3, 100), (40, 5000)]:
        expected = stats.binomtest(failure_count, part_count, alternative="less").proportion_ci(0.95).high
        assert compute_upper_bound(failure_count, part_count) == pytest.approx(expected)
    assert [compute_min_parts(0.01, failure_count, 0.95) for failure_count in (0, 1)] == [299, 473]
    assert [compute_max_failures(0.01, part_count, 1, 0.95) for part_count in (298, 299, 473)] == [-1, 0, 1]
    assert (
        compute_upper_bound(3, 100)
        < compute_upper_bound(3, 100, tuned_count=5)
        < compute_upper_bound(600, 2000, tuned_count=1000)
        == pytest.approx(1)
    )


def test_part_rates_count_each_part_once():
    part_ids, defective = np.array([0, 0, 0, 1, 1, 2, 2, 3]), np.array([1, 1, 0, 1, 1, 0, 0, 0], bool)
    escapes, overkill = compute_part_rates(np.array([1, 1, 1, 0, 1, 1, 1, 0], bool), defective, part_ids)
    assert (escapes.failed, escapes.parts, overkill.failed, overkill.parts) == (1, 2, 1, 2)


@pytest.mark.parametrize(("seed", "max_escape"), list(product(range(5), [0.01, 0.55])))
def test_thresholds_minimize_overkill_against_grid_search(seed, max_escape):
    critical_scores, defective = simulate_scores(np.random.default_rng(seed), 20, 40)
    part_ids = np.arange(len(defective))
    choice = choose_thresholds(critical_scores, defective, part_ids, CURRENT_THRESHOLDS, max_escape, 0.95)
    rejected = (critical_scores >= choice.thresholds).any(1)
    assert (~rejected[defective]).sum() <= max(0, compute_max_failures(max_escape, 20, choice.tuned_count, 0.95))
    grid = np.array(list(product(*np.vstack([critical_scores[defective], np.ones(3)]).T)))
    grid_rejected = (critical_scores >= grid[:, None]).any(2)
    feasible = (~grid_rejected[:, defective]).sum(1) <= max(0, compute_max_failures(max_escape, 20, 3, 0.95))
    assert rejected[~defective].sum() <= grid_rejected[feasible][:, ~defective].sum(1).min()


def test_escape_bound_is_valid_on_new_parts():
    rng = np.random.default_rng(0)
    held_out_scores, _ = simulate_scores(rng, 20_000, 0)
    true_rates = []
    for _ in range(30):
        critical_scores, defective = simulate_scores(rng, 100, 60)
        choice = choose_thresholds(critical_scores, defective, np.arange(len(defective)), CURRENT_THRESHOLDS, 0.1, 0.95)
        true_rates.append((held_out_scores < choice.thresholds).all(1).mean())
    assert np.sum(np.array(true_rates) > 0.1) <= 2
    assert np.median(true_rates) > 0.02


def test_thresholds_never_increase_without_good_parts():
    defective, part_ids = np.ones(12, bool), np.arange(12)
    assert (
        choose_thresholds(np.full((12, 3), 0.9), defective, part_ids, CURRENT_THRESHOLDS, 0.01, 0.95).thresholds
        == CURRENT_THRESHOLDS
    )
    assert (
        max(choose_thresholds(np.full((12, 3), 0.05), defective, part_ids, CURRENT_THRESHOLDS, 0.01, 0.95).thresholds)
        < 0.05
    )


def test_undetected_defect_does_not_lower_thresholds():
    critical_scores = np.array([[0, 0, 0]] + [[0.9, 0, 0]] * 11 + [[0.3, 0, 0], [1, 1, 1]])
    thresholds = choose_thresholds(
        critical_scores, np.arange(14) < 12, np.arange(14), CURRENT_THRESHOLDS, 0.01, 0.95
    ).thresholds
    assert 0.3 < thresholds[0] < 0.9
    assert thresholds[1:] == CURRENT_THRESHOLDS[1:]


@pytest.mark.parametrize("low_score_index", [0, 1])
def test_threshold_rejects_lowest_scoring_image_of_part(low_score_index):
    critical_scores, part_ids = np.array([[0.9]] * 24 + [[0.5]] * 4), np.arange(28) // 2
    critical_scores[low_score_index] = 0.3
    assert choose_thresholds(critical_scores, part_ids < 12, part_ids, [0.6], 0.01, 0.95).thresholds[0] <= 0.3
