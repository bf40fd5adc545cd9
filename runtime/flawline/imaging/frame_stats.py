"""Global frame statistics: brightness, contrast, and whether the frame has any detail.

Every statistic is a sum or a maximum over the frame's grey pixels, so that a GPU kernel can reduce it in one pass.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from flawline.imaging.frames import convert_channels

CELL_SIZE = 8
NOISE_LAG = 2  # in pixels; demosaicing correlates the noise of adjacent pixels


@dataclass(frozen=True)
class FrameStats:
    """Statistics of a frame's grey levels, as fractions of its full scale.

    All but `has_detail` are computed from every `compute_row_step`-th row, starting at row 0.

    Attributes:
        brightness: The mean.
        contrast: The standard deviation.
        peak: The maximum. A value above 1 means that the pixels exceed the declared bit depth.
        has_detail: False if the frame contains only noise, smooth shading and stuck pixels.
        roughness: The mean absolute difference between pixels that are `NOISE_LAG` columns apart.
    """

    brightness: float
    contrast: float
    peak: float
    has_detail: bool
    roughness: float = 0.0

    @property
    def sharpness(self) -> float:
        """The ratio of `roughness` to `contrast`. It decreases with defocus, and is independent of illumination."""
        return self.roughness / self.contrast if self.contrast else 0.0


def compute_row_step(height: int) -> int:
    """Return the interval between the rows that are sampled for statistics."""
    return max(1, height // 64)


def compute_detail_threshold(roughness: float, mean: float, contrast: float, full_scale: int) -> float:
    """Return the cell curvature above which a frame has detail, not only noise and shading, in pixel values.

    `roughness` is the mean of |pixel(x + NOISE_LAG, y) - pixel(x, y)| over the sampled rows. Pure noise has a
    contrast of 0.9 times its roughness, and any texture has more. The minimum threshold is just above one stuck pixel's
    contribution to a cell: at `full_scale` under a lens cap or glare, and otherwise at 8 bits, to detect faint detail.
    """
    stuck_pixel_value = 255 if 0.05 < mean / full_scale < 0.95 else full_scale
    return 1.13 * stuck_pixel_value / CELL_SIZE**2 + roughness * (0.6 if contrast > 1.1 * roughness else 1.2)


def compute_max_cell_curvature(grey: np.ndarray) -> float:
    """Return the maximum difference between a cell's mean and the mean of two opposite neighbouring cells.

    Cells are `CELL_SIZE` pixels square, and partial cells are ignored. Smooth shading cancels and noise averages out,
    while an edge, speck or scratch remains.
    """
    row_count, column_count = grey.shape[0] // CELL_SIZE, grey.shape[1] // CELL_SIZE
    cropped = grey[: row_count * CELL_SIZE, : column_count * CELL_SIZE]
    cells = cv2.resize(cropped, (column_count, row_count), interpolation=cv2.INTER_AREA)
    horizontal_curvature = cv2.Sobel(cells, cv2.CV_32F, 2, 0, ksize=1)[:, 1:-1]
    vertical_curvature = cv2.Sobel(cells, cv2.CV_32F, 0, 2, ksize=1)[1:-1]
    return max(cv2.norm(horizontal_curvature, cv2.NORM_INF), cv2.norm(vertical_curvature, cv2.NORM_INF)) / 2


def measure_frame(pixels: np.ndarray, full_scale: int) -> FrameStats:
    """Compute the statistics of grey or BGR `pixels`."""
    rows = convert_channels(pixels[:: compute_row_step(len(pixels))], 1)
    mean, contrast = (value.item() for value in cv2.meanStdDev(rows))
    roughness = cv2.norm(rows[:, NOISE_LAG:], rows[:, :-NOISE_LAG], cv2.NORM_L1) / rows[:, NOISE_LAG:].size
    has_detail = compute_max_cell_curvature(convert_channels(pixels, 1)) > compute_detail_threshold(
        roughness, mean, contrast, full_scale
    )
    peak = int(rows.max())
    return FrameStats(mean / full_scale, contrast / full_scale, peak / full_scale, has_detail, roughness / full_scale)
