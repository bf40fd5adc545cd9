"""Merging the detections of a frame's overlapping tiles."""

from collections.abc import Sequence

import numpy as np

from flawline.imaging.geometry import compute_box_areas, compute_box_intersections
from flawline.imaging.windows import Window
from flawline.tasks.detection.decode import Detections

SEAM_MARGIN = 0.02  # a box that ends within this fraction of a tile from its edge is truncated by that edge


def merge_windows(windows: Sequence[Window], window_detections: Sequence[Detections]) -> Detections:
    """Combine the detections of all `windows`, in frame pixels.

    The fragments and duplicates of a defect are merged into their bounding box, with the maximum of their scores.
    """
    if len(windows) == 1:
        (detections,) = window_detections
        boxes = windows[0].map_boxes_to_frame(detections.boxes)
        return Detections(boxes, detections.scores, detections.class_ids, detections.overflow)
    pairs = zip(windows, window_detections, strict=True)
    boxes = np.concatenate([window.map_boxes_to_frame(detections.boxes) for window, detections in pairs])
    scores = np.concatenate([detections.scores for detections in window_detections])
    class_ids = np.concatenate([detections.class_ids for detections in window_detections])
    tiles = np.array([window.box for window in windows], np.float32)
    offsets = np.cumsum([0, *(len(detections.boxes) for detections in window_detections)])
    parents = list(range(len(boxes)))  # a union-find forest; each root is the top-scoring box of its set

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    nonempty_tiles = np.flatnonzero(np.diff(offsets))
    for position, first in enumerate(nonempty_tiles):
        previous_tiles = nonempty_tiles[:position]
        for second in previous_tiles[compute_box_intersections(tiles[[first]], tiles[previous_tiles])[0] > 0]:
            first_rows, second_rows = slice(*offsets[first : first + 2]), slice(*offsets[second : second + 2])
            matches = _match_boxes(boxes[first_rows], tiles[first], boxes[second_rows], tiles[second])
            for row, column in np.argwhere(matches & (class_ids[first_rows, None] == class_ids[second_rows])).tolist():
                roots = find_root(first_rows.start + row), find_root(second_rows.start + column)
                child, parent = sorted(roots, key=scores.__getitem__)
                parents[child] = parent
    group_ids = np.array([find_root(index) for index in range(len(boxes))], np.intp)
    merged_boxes = boxes.copy()
    np.minimum.at(merged_boxes[:, :2], group_ids, boxes[:, :2])
    np.maximum.at(merged_boxes[:, 2:], group_ids, boxes[:, 2:])
    keep_indices = np.unique(group_ids)
    keep_indices = keep_indices[np.argsort(-scores[keep_indices], kind="stable")]
    overflow = any(detections.overflow for detections in window_detections)
    return Detections(merged_boxes[keep_indices], scores[keep_indices], class_ids[keep_indices], overflow)


def _match_boxes(first: np.ndarray, first_tile: np.ndarray, second: np.ndarray, second_tile: np.ndarray) -> np.ndarray:
    """Return a mask of the box pairs that overlap by half the smaller area, or that overlap and both end at a seam."""
    intersections = compute_box_intersections(first, second)
    min_areas = np.minimum(compute_box_areas(first)[:, None], compute_box_areas(second))
    both_at_seam = _is_at_seam(first, first_tile, second_tile)[:, None] & _is_at_seam(second, second_tile, first_tile)
    return (intersections > 0) & ((intersections >= min_areas / 2) | both_at_seam)


def _is_at_seam(boxes: np.ndarray, tile: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
    """Return a mask of the `boxes` that end at an edge of `tile` beyond which `neighbour` extends."""
    seams = np.concatenate([neighbour[:2] < tile[:2], neighbour[2:] > tile[2:]])
    return ((np.abs(boxes - tile) <= SEAM_MARGIN * np.tile(tile[2:] - tile[:2], 2)) & seams).any(1)
