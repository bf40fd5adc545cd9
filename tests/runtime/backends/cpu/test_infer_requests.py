"""Box layers that run on patches must match their outputs on the full feature map."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.backends.cpu.infer_requests import HALO_SIZE, PATCH_SIZE, FrameRequests, plan_patches
from flawline.backends.cpu.model_builder import _build_patch_model, build_models, openvino, ops
from flawline.loading import open_model


@settings(derandomize=True, deadline=None)
@given(st.integers(PATCH_SIZE, 90), st.integers(PATCH_SIZE, 90), st.lists(st.integers(0, 8099), min_size=1, max_size=6))
def test_each_cell_is_assigned_to_one_patch_with_its_halo(height, width, cells):
    rows, columns = np.divmod(np.array(cells) % (height * width), width)
    patches = plan_patches(rows, columns, (height, width))
    assert patches or 2 * len(cells) * PATCH_SIZE**2 > height * width
    assert not patches or (sum(cell_mask.astype(int) for *_, cell_mask in patches) == 1).all()
    for top, left, cell_mask in patches:
        for start, coordinates, map_length in (top, rows[cell_mask], height), (left, columns[cell_mask], width):
            assert 0 <= start <= max(coordinates.min() - HALO_SIZE, 0)
            assert min(coordinates.max() + HALO_SIZE, map_length - 1) < start + PATCH_SIZE <= map_length


def test_patch_box_logits_match_the_full_map():
    bundle, core = open_model("magnetic-tile"), openvino.Core()
    manifest = bundle.manifest.model_copy(update={"input_size": (448, 320)})
    models = build_models(core, bundle.read_verified_file(), manifest)
    requests = FrameRequests(
        [core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}) for model in models], manifest
    )
    assert [bool(branch.patch_request) for branch in requests.branches] == [True, True, False]
    rng = np.random.default_rng(0)
    requests.pixels[:] = rng.integers(0, 255, requests.pixels.shape)
    requests.trunk.infer()
    full_map_logits = requests[np.arange(len(requests.class_logits))]
    for branch in requests.branches[:2]:
        branch.full_map_request = None  # so that only the patch request can run
    first_anchors = [0, 55, 56 * 39, 56 * 40 - 1, *rng.integers(0, 56 * 39, 20)]
    groups = [
        [first_anchor, *((first_anchor + rng.integers(-9, 9, (2, 2)) @ [56, 1]) % (56 * 40))]
        for first_anchor in first_anchors
    ]
    for anchors in map(np.array, [*groups, [56 * 40 + 300, 7, len(full_map_logits) - 1]]):
        np.testing.assert_allclose(requests[anchors], full_map_logits[anchors], atol=1e-3)


@pytest.mark.parametrize(
    ("kernel_size", "pooled", "has_patches"), [(5, False, True), (7, False, False), (3, True, False)]
)
def test_receptive_field_beyond_the_halo_disables_patches(kernel_size, pooled, has_patches):
    features, pads = ops.parameter([1, 40, 40, 1], np.float32), [kernel_size // 2] * 2
    x = ops.transpose(features, [0, 3, 1, 2])
    x = ops.convolution(x, np.ones((4, 1, kernel_size, kernel_size), np.float32), [1, 1], pads, pads, [1, 1])
    x = ops.multiply(x, ops.reduce_mean(x, [2, 3], True)) if pooled else x
    assert (_build_patch_model(openvino.Model([x], [features])) is not None) == has_patches
