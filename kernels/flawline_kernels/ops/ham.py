"""The HAM launcher. plugin/layers.cu is its C++ equivalent."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from flawline_kernels.contract import HAM_MAX_SPLITS, HAM_REDUCTION, HAMShape, check_aligned
from flawline_kernels.jit.launcher import launch_kernel
from flawline_kernels.ops.tilings import Tiling, get_candidate_tilings

HEADER = "ham.cuh"
_THREADS = 256


def get_ham_kernel_names(tiling: Tiling) -> list[str]:
    """Return the C++ names of the kernels of `tiling`, in launch order."""
    (channels,), (pixels, rows, columns) = tiling.widths, tiling.tile_sizes
    return [f"flawline::ham_pool<{channels}, {pixels}>", f"flawline::ham_gate<{channels}, {rows}, {columns}>"]


def launch_ham(
    shape: HAMShape, inputs: Sequence[int], output: int, workspace: int, stream: int, tiling: Tiling | None = None
) -> None:
    """Enqueue HAM. `inputs` point to the activations, then to the weights in the order of `pack_ham`."""
    tiling = tiling or get_candidate_tilings(shape.channels)[0]
    (pool_kernel, gate_kernel), (pixels, rows, columns) = get_ham_kernel_names(tiling), tiling.tile_sizes
    check_aligned("HAM", [*inputs, output], workspace)
    activations, spatial, squeeze, excite = inputs
    hidden, pooled = workspace, workspace + 4 * shape.batch * HAM_MAX_SPLITS * shape.channels // HAM_REDUCTION
    split_count = min(ceil(shape.height * shape.width / pixels), HAM_MAX_SPLITS)
    size = np.array([shape.batch, shape.height, shape.width, split_count], np.int32)
    tile_count = shape.batch * ceil(shape.height / rows) * ceil(shape.width / columns)
    launch_kernel(
        HEADER, pool_kernel, shape.batch * split_count, _THREADS, [activations, squeeze, hidden, pooled, size], stream
    )
    launch_kernel(
        HEADER, gate_kernel, tile_count, _THREADS, [activations, spatial, excite, hidden, pooled, output, size], stream
    )
