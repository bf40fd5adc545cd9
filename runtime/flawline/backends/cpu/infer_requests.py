"""OpenVINO infer requests for one frame: the trunk, and box branches that run only around candidate anchors."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from flawline.errors import ModelError
from flawline.manifest import Manifest

PATCH_SIZE = 16  # edge length in feature map cells
HALO_SIZE = 2  # width of a patch's border, where the receptive field extends outside the patch


def plan_patches(rows: np.ndarray, columns: np.ndarray, shape: Sequence[int]) -> list[tuple[int, int, np.ndarray]]:
    """Return (top, left, mask of assigned cells) per patch, or [] if the patches would cover over half of the map."""
    patches: list[tuple[int, int, np.ndarray]] = []
    unassigned_mask = np.ones(len(rows), bool)
    while unassigned_mask.any():
        if 2 * (len(patches) + 1) * PATCH_SIZE**2 > shape[0] * shape[1]:
            return []
        first_index, cell_mask, corner = unassigned_mask.argmax(), unassigned_mask.copy(), []
        for cells, map_length in zip((rows, columns), shape, strict=False):
            start = min(max(int(cells[first_index]) - PATCH_SIZE // 2, 0), map_length - PATCH_SIZE)
            corner.append(start)
            if start > 0:  # at the map's edge, a patch has the same padding as the map
                cell_mask &= cells >= start + HALO_SIZE
            if start + PATCH_SIZE < map_length:
                cell_mask &= cells < start + PATCH_SIZE - HALO_SIZE
        patches.append((corner[0], corner[1], cell_mask))
        unassigned_mask &= ~cell_mask
    return patches


class BoxBranch:
    """The box layers of one pyramid level. Indexing by flat cell indices runs them and returns the box logits."""

    def __init__(self, features: Any, full_map_model: Any, patch_model: Any) -> None:
        self.full_map_request = full_map_model.create_infer_request()
        self.patch_request = patch_model and patch_model.create_infer_request()
        self.full_map_request.set_input_tensor(features)
        self.logits = self.full_map_request.get_output_tensor().data[0]
        self._features = features.data[0]
        if self.patch_request:
            self._patch_features = self.patch_request.get_input_tensor().data[0]
            self._patch_logits = self.patch_request.get_output_tensor().data.reshape(PATCH_SIZE, PATCH_SIZE, -1)

    def __getitem__(self, cells: np.ndarray) -> np.ndarray:
        rows, columns = np.divmod(cells, self._features.shape[1])
        if not (patches := self.patch_request and plan_patches(rows, columns, self._features.shape)):
            self.full_map_request.infer(share_outputs=True)
            return self.logits[cells]
        logits = np.empty((len(cells), self.logits.shape[1]), np.float32)
        for top, left, cell_mask in patches:
            self._patch_features[:] = self._features[top : top + PATCH_SIZE, left : left + PATCH_SIZE]
            self.patch_request.infer(share_outputs=True)
            logits[cell_mask] = self._patch_logits[rows[cell_mask] - top, columns[cell_mask] - left]
        return logits


class FrameRequests:
    """Infer requests for the models from `build_models`. Indexing by anchor indices returns their box logits."""

    def __init__(self, models: Sequence[Any], manifest: Manifest) -> None:
        self.trunk, level_count = models[0].create_infer_request(), len(manifest.strides)
        pixels = self.trunk.get_input_tensor().data[0]
        self.pixels = pixels[..., 0] if manifest.channels == 1 else pixels
        self.class_logits = self.trunk.get_output_tensor(0).data[0]
        model_pairs = zip_longest(models[1 : 1 + level_count], models[1 + level_count :])
        self.branches = [
            BoxBranch(self.trunk.get_output_tensor(level), *pair) for level, pair in enumerate(model_pairs, 1)
        ]
        self._level_logits = [branch.logits for branch in self.branches] or [self.trunk.get_output_tensor(1).data[0]]
        if self._level_logits[0].shape[1] != 4 * manifest.box_bins:
            raise ModelError(
                f"the box logits do not have the manifest's {manifest.box_bins} bins", hint="export the model again"
            )
        self._level_offsets = np.cumsum([0, *map(len, self._level_logits)]).tolist()

    def __getitem__(self, anchors: np.ndarray) -> np.ndarray:
        if not self.branches:
            return self._level_logits[0][anchors]
        box_logits = np.empty((len(anchors), self._level_logits[0].shape[1]), np.float32)
        for branch, start in zip(self.branches, self._level_offsets, strict=False):
            level_mask = (anchors >= start) & (anchors < start + len(branch.logits))
            if level_mask.any():
                box_logits[level_mask] = branch[anchors[level_mask] - start]
        return box_logits
