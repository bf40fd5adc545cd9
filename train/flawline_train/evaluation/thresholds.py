"""Threshold search: minimize overkill subject to a limit on escapes.

All scores here are critical scores: the highest threshold at which a class rejects an image. A part counts as an escape
if any image of its defect passes, and as overkill if any of its images is rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_matrix
from scipy.special import expit, logit

from flawline_train.evaluation.binomial_bounds import compute_max_failures, compute_upper_bound, get_good_part_mask
from flawline_train.evaluation.metrics import MIN_EVAL_THRESHOLD

_MAX_THRESHOLD = 0.999
_LOGIT_MARGIN = 0.5  # from the nearest parts' scores, if the gap allows it, because backends round differently
_SOLVER_TIMEOUT_SECONDS = 30  # on a timeout, the best solution so far is used


@dataclass(frozen=True)
class ThresholdChoice:
    thresholds: list[float]
    tuned_count: int  # number of thresholds that were fitted independently to the defective parts


def choose_thresholds(
    critical_scores: np.ndarray,
    defective: np.ndarray,
    part_ids: np.ndarray,
    current_thresholds: Sequence[float],
    max_escape: float,
    confidence: float,
) -> ThresholdChoice:
    """Minimize overkill with the escape bound at most `max_escape`. If that is infeasible, minimize escapes.

    Per-class thresholds need more parts for the same bound, so a single upper limit for all classes is also tried.
    """
    scores = np.where(critical_scores >= MIN_EVAL_THRESHOLD, critical_scores.clip(max=_MAX_THRESHOLD), 0)
    good_scores = _get_max_by_part(scores, part_ids, get_good_part_mask(defective, part_ids))
    search = _ThresholdSearch(scores[defective], part_ids[defective], good_scores)
    part_count, class_count = len(search.min_part_scores), scores.shape[1]
    undetected_count = int((search.min_part_scores == 0).sum())
    candidates = []
    for tuned_count in sorted({1, class_count}):
        allowed_escapes = max(undetected_count, compute_max_failures(max_escape, part_count, tuned_count, confidence))
        upper_limits = np.full(class_count, np.append(search.min_part_scores, MIN_EVAL_THRESHOLD)[allowed_escapes])
        if tuned_count > 1:
            upper_limits = search.optimize_limits(allowed_escapes, upper_limits)
        thresholds = search.clip_thresholds(np.array(current_thresholds), upper_limits)
        escape_bound = compute_upper_bound(search.count_escapes(thresholds), part_count, tuned_count, confidence)
        sort_key = escape_bound > max_escape, search.count_overkill(thresholds), tuned_count
        candidates.append((sort_key, ThresholdChoice(thresholds.tolist(), tuned_count)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _get_max_by_part(scores: np.ndarray, part_ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    unique_ids, part_indices = np.unique(part_ids[mask], return_inverse=True)
    max_scores = np.zeros((len(unique_ids), scores.shape[1]))
    np.maximum.at(max_scores, part_indices, scores[mask])
    return max_scores


class _ThresholdSearch:
    def __init__(self, defect_scores: np.ndarray, part_ids: np.ndarray, good_scores: np.ndarray) -> None:
        """`defect_scores` and `part_ids` have one row per defective image, and `good_scores` one per good part."""
        self._defect_scores, self._good_scores = defect_scores, good_scores
        self._part_ids = np.unique(part_ids, return_inverse=True)[1]
        min_part_scores = np.ones(self._part_ids.max() + 1)
        np.minimum.at(min_part_scores, self._part_ids, defect_scores.max(1))
        self.min_part_scores = np.sort(min_part_scores)  # over each defective part's images

    def count_escapes(self, thresholds: np.ndarray) -> int:
        return len(np.unique(self._part_ids[(self._defect_scores < thresholds).all(1)]))

    def count_overkill(self, thresholds: np.ndarray) -> int:
        return int((self._good_scores >= thresholds).any(1).sum())

    def clip_thresholds(self, thresholds: np.ndarray, upper_limits: np.ndarray) -> np.ndarray:
        """Clip `thresholds` to lie above the scores of the good parts that pass, and at most at `upper_limits`."""
        passing_scores = self._good_scores[(self._good_scores < upper_limits).all(1)]
        low, high = logit(passing_scores.max(0, initial=MIN_EVAL_THRESHOLD)), logit(upper_limits)
        margin = np.minimum(_LOGIT_MARGIN, (high - low) / 2)
        minimum, maximum = (expit(bound).clip(max=upper_limits) for bound in (low + margin, high - margin))
        return thresholds.clip(minimum, maximum)

    def optimize_limits(self, allowed_escapes: int, initial_limits: np.ndarray) -> np.ndarray:
        """Return the upper limits with the least overkill: `initial_limits`, a greedy solution or the MILP solution."""
        scores, sorted_good = self._defect_scores, np.sort(self._good_scores, 0)
        # The cost of rejecting an image by a class is the number of good parts that score at least as high.
        lower_counts = np.column_stack([np.searchsorted(*pair) for pair in zip(sorted_good.T, scores.T, strict=True)])
        costs = np.where(scores > 0, len(sorted_good) - lower_counts, np.inf)
        best_limits = min(initial_limits, self._solve_greedy(costs, allowed_escapes), key=self.count_overkill)
        candidate_scores, zero_cost = np.where(costs < self.count_overkill(best_limits), scores, 0), costs == 0
        has_cost = ~zero_cost.any(1)
        milp_limits = self._solve_milp(candidate_scores[has_cost], self._part_ids[has_cost], allowed_escapes)
        if milp_limits is None:
            return best_limits
        zero_cost_limits = np.where(zero_cost, scores, _MAX_THRESHOLD).min(0)
        return min(best_limits, np.minimum(milp_limits, zero_cost_limits), key=self.count_overkill)

    def _solve_greedy(self, costs: np.ndarray, allowed_escapes: int) -> np.ndarray:
        """Let the highest-cost parts escape, and reject every other image by its lowest-cost class."""
        part_costs = np.zeros(len(self.min_part_scores))
        np.maximum.at(part_costs, self._part_ids, costs.min(1))
        rejected = ~np.isin(self._part_ids, np.argsort(-part_costs, kind="stable")[:allowed_escapes])
        is_min_cost = costs.argmin(1)[:, None] == np.arange(costs.shape[1])
        return np.where(is_min_cost & rejected[:, None], self._defect_scores, _MAX_THRESHOLD).min(0)

    def _solve_milp(self, scores: np.ndarray, part_ids: np.ndarray, allowed_escapes: int) -> np.ndarray | None:
        """The variables are, in order: a good part is rejected; a defective part escapes; a threshold is <= a level."""
        good_count, class_count = self._good_scores.shape
        levels = [np.unique(column[column > 0]) for column in scores.T]
        offsets = np.cumsum([good_count + len(self.min_part_scores), *map(len, levels)])
        # Each constraint is ({variable index: coefficient}, lower bound of the sum).
        constraints: list[tuple[dict[Any, int], int]] = [
            (dict.fromkeys(range(good_count, offsets[0]), -1), -allowed_escapes)
        ]
        for image_scores, part_id in zip(scores, part_ids, strict=True):
            level_variables = (
                offsets[class_id] + levels[class_id].searchsorted(image_scores[class_id])
                for class_id in np.flatnonzero(image_scores)
            )
            constraints.append((dict.fromkeys([good_count + part_id, *level_variables], 1), 1))
        for offset, class_levels, good_scores in zip(offsets, levels, self._good_scores.T, strict=False):
            constraints += [({index: 1, index - 1: -1}, 0) for index in range(offset + 1, offset + len(class_levels))]
            ranks = np.searchsorted(class_levels, good_scores, "right")
            constraints += [({part_id: 1, offset + ranks[part_id] - 1: -1}, 0) for part_id in np.flatnonzero(ranks)]
        entries = [(row, *term) for row, (terms, _) in enumerate(constraints) for term in terms.items()]
        rows, columns, coefficients = np.array(entries).T
        indices = rows.astype(np.int32), columns.astype(np.int32)
        solution = milp(
            np.arange(offsets[-1]) < good_count,
            integrality=np.arange(offsets[-1]) >= good_count,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(
                coo_matrix((coefficients, indices), (len(constraints), offsets[-1])),
                [lower_bound for _, lower_bound in constraints],
            ),
            options={"time_limit": _SOLVER_TIMEOUT_SECONDS},
        ).x
        if solution is None:
            return None
        return np.array(
            [
                levels[class_id][solution[offsets[class_id] : offsets[class_id + 1]] > 0.5].min(initial=_MAX_THRESHOLD)
                for class_id in range(class_count)
            ]
        )
