"""Selecting samples from sequences."""

from collections.abc import Sequence

import numpy as np


def subsample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, in order, starting with the first."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(len(items), max_count), dtype=int)]


def interleave_sequences[Item](*sequences: Sequence[Item]) -> list[Item]:
    """Return the first item of each sequence, then the second of each, and so on until all are exhausted."""
    max_length = max(map(len, sequences), default=0)
    return [sequence[index] for index in range(max_length) for sequence in sequences if index < len(sequence)]
