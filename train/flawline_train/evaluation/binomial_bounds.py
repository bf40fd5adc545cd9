"""Upper confidence bounds on the escape and overkill rates, from failure counts."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv

DEFAULT_CONFIDENCE = 0.95


def compute_upper_bound(
    failure_count: int, part_count: int, tuned_count: int = 1, confidence: float = DEFAULT_CONFIDENCE
) -> float:
    """Return an upper bound on the true failure rate, when `tuned_count` thresholds were fitted to the same parts.

    With one threshold, this is the exact binomial (Clopper-Pearson) bound. Each further threshold can be fitted to one
    more part, and the significance level is divided by the number of ways to choose those parts.
    """
    if (effective_failures := failure_count + tuned_count - 1) >= part_count:
        return 1.0
    alpha = (1 - confidence) * (1 / math.comb(effective_failures, failure_count))
    return 1 - float(betaincinv(part_count - effective_failures, effective_failures + 1, alpha))


def compute_max_failures(max_rate: float, part_count: int, tuned_count: int, confidence: float) -> int:
    """Return the maximum failure count whose bound is at most `max_rate`, or -1 if zero failures exceed it."""

    def is_bound_exceeded(failure_count: int) -> bool:
        return compute_upper_bound(failure_count, part_count, tuned_count, confidence) > max_rate

    return bisect_left(range(part_count), True, key=is_bound_exceeded) - 1


def compute_min_parts(max_rate: float, failure_count: int, confidence: float) -> int:
    """Return the minimum part count for which `failure_count` failures have a bound of at most `max_rate`."""
    return bisect_left(
        range(10**15), True, key=lambda count: compute_upper_bound(failure_count, count, 1, confidence) <= max_rate
    )


@dataclass(frozen=True)
class PartRate:
    """A failure rate over parts. The fields are JSON keys. `rate` and `bound` are None if `parts` is 0."""

    failed: int
    parts: int
    rate: float | None
    bound: float | None

    @property
    def bound_percentage(self) -> str:
        """`bound` as a percentage, rounded up so that it remains an upper bound: 1.004% becomes 1.01%."""
        return f"{math.ceil((self.bound or 1) * 10_000) / 100:.2f}%"

    @classmethod
    def from_images(cls, failed: np.ndarray, part_ids: np.ndarray, tuned_count: int, confidence: float) -> Self:
        """`failed` and `part_ids` have one element per image. A part fails if any of its images does."""
        failure_count, part_count = len(np.unique(part_ids[failed])), len(np.unique(part_ids))
        if not part_count:
            return cls(0, 0, None, None)
        bound = compute_upper_bound(failure_count, part_count, tuned_count, confidence)
        return cls(failure_count, part_count, failure_count / part_count, bound)


def compute_part_rates(
    rejected: np.ndarray,
    defective: np.ndarray,
    part_ids: np.ndarray,
    tuned_count: int = 1,
    confidence: float = DEFAULT_CONFIDENCE,
) -> tuple[PartRate, PartRate]:
    """Return the escape rate and the overkill rate. Each array has one element per image."""
    good = get_good_part_mask(defective, part_ids)
    return (
        PartRate.from_images(~rejected[defective], part_ids[defective], tuned_count, confidence),
        PartRate.from_images(rejected[good], part_ids[good], tuned_count, confidence),
    )


def get_good_part_mask(defective: np.ndarray, part_ids: np.ndarray) -> np.ndarray:
    """Return which images belong to good parts. A defect-free image of a defective part does not."""
    return ~np.isin(part_ids, part_ids[defective])
