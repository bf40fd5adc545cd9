"""The ADConv launcher. plugin/layers.cu is its C++ equivalent."""

from collections.abc import Sequence
from itertools import batched
from math import ceil
from typing import NamedTuple

import numpy as np

from flawline_kernels.contract import ADConvShape, check_aligned
from flawline_kernels.jit.launcher import launch_kernel
from flawline_kernels.ops.tilings import Tiling, get_candidate_tilings

HEADER = "adconv.cuh"
_HALO_TILE_COLUMNS = 16


class _Tile(NamedTuple):
    pixels: int
    channels: int
    depth: int
    stages: int
    warps_m: int
    warps_n: int

    @property
    def thread_count(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def __str__(self) -> str:
        return f"flawline::Tile<{', '.join(map(str, self))}>"


def _get_tiles(tiling: Tiling) -> list[_Tile]:
    return [_Tile(*sizes) for sizes in batched(tiling.tile_sizes, len(_Tile._fields))]


def get_adconv_kernel_names(tiling: Tiling) -> list[str]:
    """Return the C++ names of the kernels of `tiling`, in launch order."""
    in_channels, out_channels = tiling.widths
    tiles = _get_tiles(tiling)
    if len(tiles) == 1:
        return [f"flawline::adconv_fused<{in_channels}, {out_channels}, {tiles[0]}>"]
    return [
        f"flawline::adconv_dilated<{in_channels}, {out_channels}, {tiles[0]}>",
        f"flawline::adconv_separable<{out_channels}, {tiles[1]}>",
    ]


def launch_adconv(
    shape: ADConvShape, inputs: Sequence[int], output: int, workspace: int, stream: int, tiling: Tiling | None = None
) -> None:
    """Enqueue ADConv. `inputs` point to the activations, then to the weights in the order of `pack_adconv`."""
    tiling = tiling or get_candidate_tilings(shape.in_channels, shape.out_channels)[0]
    tiles, names = _get_tiles(tiling), get_adconv_kernel_names(tiling)
    check_aligned("ADConv", [*inputs, output], workspace if shape.workspace_bytes else None)
    size = np.array([shape.batch, shape.height, shape.width, shape.dilation], np.int32)
    batch, channels, rows, columns = shape.output_shape
    if len(tiles) == 1:
        tile_count = ceil(rows / (tiles[0].pixels // _HALO_TILE_COLUMNS - 2)) * ceil(columns / (_HALO_TILE_COLUMNS - 2))
        launch_kernel(HEADER, names[0], batch * tile_count, tiles[0].thread_count, [*inputs, output, size], stream)
        return
    pointers = [*inputs[:2], workspace], [workspace, *inputs[2:], output]
    for name, tile, arguments in zip(names, tiles, pointers, strict=True):
        block_count = ceil(batch * rows * columns / tile.pixels) * (channels // tile.channels)
        launch_kernel(HEADER, name, block_count, tile.thread_count, [*arguments, size], stream)
