"""Heads map the neck's three levels to the raw outputs that `flawline.tasks.detection.decode` describes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flawline_train.models.config import NetworkConfig
from flawline_train.models.layers import ConvUnit

_DEFECT_PRIOR = 1e-3


class Trunk(NamedTuple):
    layers: nn.Module
    width: int


class HeadLevel(nn.Module):
    def __init__(
        self, shared: nn.Module, box_trunk: Trunk, class_trunk: Trunk, class_count: int, bin_count: int
    ) -> None:
        super().__init__()
        self.shared, self.box_trunk, self.class_trunk = shared, box_trunk.layers, class_trunk.layers
        self.box_out = nn.Conv2d(box_trunk.width, 4 * bin_count, 1)
        self.class_out = nn.Conv2d(class_trunk.width, class_count, 1)
        # Initial box edges are about two strides from the anchor: most defects are small, and assignment needs overlap.
        edge_bias = -0.4 * torch.arange(bin_count) if bin_count > 1 else torch.full((1,), 2.0)
        self.box_out.bias = nn.Parameter(edge_bias.repeat(4))
        self.class_out.bias = nn.Parameter(torch.full((class_count,), math.log(_DEFECT_PRIOR)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.shared(x)
        boxes, scores = self.box_out(self.box_trunk(x)), self.class_out(self.class_trunk(x))
        return boxes.permute(0, 2, 3, 1).flatten(1, 2), scores.permute(0, 2, 3, 1).flatten(1, 2)


class Head(nn.Module):
    def __init__(self, levels: Sequence[HeadLevel], bin_count: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(levels)
        # The distance of each bin, in strides. The papers count these among the parameters.
        self.bin_steps = nn.Parameter(torch.arange(bin_count, dtype=torch.float32), requires_grad=False)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        boxes, scores = zip(*(level(x) for level, x in zip(self.levels, features, strict=True)), strict=True)
        return torch.cat(boxes, 1), torch.cat(scores, 1)


def build_decoupled_head(widths: Sequence[int], class_count: int, config: NetworkConfig) -> Head:
    """The YOLOv8 head: two 3x3s for boxes and two for classes, at each level."""

    def build_trunk(in_channels: int, width: int) -> Trunk:
        units = (
            ConvUnit(in_channels, width, 3, 1, config.activation_class),
            ConvUnit(width, width, 3, 1, config.activation_class),
        )
        return Trunk(nn.Sequential(*units), width)

    bin_count = config.box_bins
    box_width, class_width = max(16, widths[0] // 4, 4 * bin_count), max(widths[0], min(class_count, 100))
    levels = [
        HeadLevel(nn.Identity(), build_trunk(width, box_width), build_trunk(width, class_width), class_count, bin_count)
        for width in widths
    ]
    return Head(levels, bin_count)


def build_shared_head(widths: Sequence[int], class_count: int, config: NetworkConfig) -> Head:
    """One 3x3 at each level, shared by boxes and classes."""
    levels = []
    for width in widths:
        shared_conv, trunk = ConvUnit(width, width, 3, 1, config.activation_class), Trunk(nn.Identity(), width)
        levels.append(HeadLevel(shared_conv, trunk, trunk, class_count, config.box_bins))
    return Head(levels, config.box_bins)


HEADS: dict[str, Callable[[Sequence[int], int, NetworkConfig], Head]] = {
    "decoupled": build_decoupled_head,
    "shared": build_shared_head,
}
