"""Grouping the images of one physical part by their pixels.

The fingerprint is the spectrum of the surface's fine texture. Its magnitudes are invariant to translation and exposure,
so they select the candidate pairs. Phase correlation then verifies each pair, with and without mirroring.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

_FFT_SIZE = 64
_WINDOW = np.sqrt(np.outer(np.hanning(_FFT_SIZE), np.hanning(_FFT_SIZE)), dtype=np.float32)
_LOW_FREQUENCY_COUNT = 17  # per axis; only these frequencies select the candidates
_NEIGHBOR_COUNT, _RANDOM_PAIR_COUNT = 8, 200
_MIN_CORRELATION = 0.19  # unrelated textures correlate at about 0.08, and slightly more with a common outline
_MAX_GROUP_FRACTION, _MAX_GROUP_SIZE = 0.1, 24  # a group that exceeds both is a product type, not one part
_PAIR_BATCH_SIZE = 16

_PHASORS = np.exp(2j * np.pi * np.arange(256) / 256).astype(np.complex64)
_WEIGHTS = np.exp(-(fft.fftfreq(_FFT_SIZE)[:, None] ** 2 + fft.rfftfreq(_FFT_SIZE) ** 2) / 0.18).astype(np.float32)
_WEIGHTS /= fft.irfft2(_WEIGHTS).max()
_MIRRORED_ROWS = -np.arange(_FFT_SIZE)
_K_MEANS_TREE_PARAMETERS: dict[str, int | float | str] = {"algorithm": 2, "branching": 32, "iterations": 3}


class Fingerprint(NamedTuple):
    magnitudes: np.ndarray
    phases: np.ndarray  # uint8, in units of 2 pi / 256


def compute_fingerprint(gray: np.ndarray) -> Fingerprint:
    thumbnail = cv2.resize(gray, (_FFT_SIZE, _FFT_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
    # A median filter preserves edges, so the residual excludes the outline that all parts share.
    texture = thumbnail - cv2.medianBlur(thumbnail, 5)
    texture /= np.abs(texture) + 0.002 * thumbnail.max() + 1e-6
    spectrum = fft.rfft2(texture * _WINDOW)
    magnitudes = np.sqrt(np.abs(spectrum[:, :_LOW_FREQUENCY_COUNT]))
    phases = np.rint(np.angle(spectrum) * (128 / np.pi)).astype(np.int16).astype(np.uint8)
    return Fingerprint((magnitudes + magnitudes[_MIRRORED_ROWS])[:_LOW_FREQUENCY_COUNT].flatten(), phases)


def group_near_duplicates(fingerprints: Sequence[Fingerprint], image_keys: Sequence[Sequence[Hashable]]) -> list[int]:
    """Return a group ID per image. Images are grouped if their fingerprints match or their `image_keys` intersect."""
    first_indices: dict[Hashable, int] = {}
    key_pairs = [(index, first_indices.setdefault(key, index)) for index, keys in enumerate(image_keys) for key in keys]
    pairs = np.concatenate([np.array(key_pairs, int).reshape(-1, 2), _find_matching_pairs(fingerprints)])
    return _label_components(pairs, len(fingerprints)).tolist()


def _find_matching_pairs(fingerprints: Sequence[Fingerprint]) -> np.ndarray:
    if (image_count := len(fingerprints)) < 2:
        return np.empty((0, 2), int)
    magnitudes, phases = map(np.stack, zip(*fingerprints, strict=True))
    # A fixed camera adds a common pattern to all images, so a match must score far above a random pair.
    random_pairs = np.random.default_rng(0).integers((0, 1), image_count, (_RANDOM_PAIR_COUNT, 2)).cumsum(1)
    baseline = float(np.quantile(_correlate_pairs(phases, random_pairs % image_count), 0.4))
    threshold = max(_MIN_CORRELATION, min(2 * baseline, 1 - (1 - baseline) / 8))
    pairs, scores = np.empty((0, 2), int), np.empty(0)
    indices, query_mask = np.arange(image_count), np.ones(image_count, bool)
    # A burst of near-identical images fills its own neighbor lists, so query again with one image per such group.
    while len(indices) > 1 and query_mask.any():
        neighbors = indices[_find_nearest_neighbors(magnitudes[indices])[query_mask]]
        candidates = np.column_stack([np.repeat(indices[query_mask], neighbors.shape[1]), neighbors.ravel()])
        new_pairs, new_scores = _verify_pairs(phases, candidates, threshold)
        pairs, scores = np.concatenate([pairs, new_pairs]), np.concatenate([scores, new_scores])
        group_ids = _label_components(pairs, image_count)
        _, first_indices, group_sizes = np.unique(group_ids[indices], return_index=True, return_counts=True)
        indices, query_mask = indices[first_indices], group_sizes > _NEIGHBOR_COUNT / 2
    for min_score in np.linspace(_MIN_CORRELATION, 1, 40):
        group_ids = _label_components(pairs, image_count)
        is_oversized = np.bincount(group_ids) > max(_MAX_GROUP_SIZE, _MAX_GROUP_FRACTION * image_count)
        if not is_oversized.any():
            break
        keep_mask = (scores > min_score) | ~is_oversized[group_ids[pairs[:, 0]]]
        pairs, scores = pairs[keep_mask], scores[keep_mask]
    return pairs


def _verify_pairs(phases: np.ndarray, candidates: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `candidates` whose phase correlation exceeds `threshold`, and their scores."""
    pairs = np.unique(np.sort(candidates[candidates[:, 0] != candidates[:, 1]], 1), axis=0)
    scores = _correlate_pairs(phases, pairs)
    group_ids = _label_components(pairs[scores > threshold], len(phases))
    is_disconnected = group_ids[pairs[:, 0]] != group_ids[pairs[:, 1]]
    scores[is_disconnected] = _correlate_pairs(phases, pairs[is_disconnected], mirrored=True)
    return pairs[scores > threshold], scores[scores > threshold]


def _find_nearest_neighbors(magnitudes: np.ndarray) -> np.ndarray:
    """Return the indices of each row's nearest rows, including itself. A k-means tree avoids quadratic time."""
    features = magnitudes - magnitudes.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-6
    cv2.setRNGSeed(0)
    tree = cv2.flann.Index(features, _K_MEANS_TREE_PARAMETERS)
    return tree.knnSearch(features, min(_NEIGHBOR_COUNT + 1, len(features)), params={"checks": 1024})[0]


def _correlate_pairs(phases: np.ndarray, pairs: np.ndarray, mirrored: bool = False) -> np.ndarray:
    """Return each pair's peak correlation over all shifts, 1 if identical. With `mirrored`, over the three flips."""
    peaks = np.empty(len(pairs))
    for start in range(0, len(pairs), _PAIR_BATCH_SIZE):
        batch = slice(start, start + _PAIR_BATCH_SIZE)
        first_phases, second_phases = phases[pairs[batch].T]
        flipped_phases = second_phases[:, _MIRRORED_ROWS]
        variants = [-second_phases, flipped_phases, -flipped_phases] if mirrored else [second_phases]
        peaks[batch] = fft.irfft2(_PHASORS.take(first_phases - np.stack(variants)) * _WEIGHTS).max((0, 2, 3))
    return peaks


def _label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    return connected_components(coo_matrix((np.ones(len(edges)), edges.T), (node_count, node_count)), directed=False)[1]
