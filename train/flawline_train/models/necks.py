"""Necks fuse the features at strides 8, 16 and 32. Each is built from the config."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flawline_train.models.blocks import Bottleneck, C2f
from flawline_train.models.config import NetworkConfig
from flawline_train.models.layers import ConvUnit, Foldable, upsample_nearest


class Neck(nn.Module):
    widths: tuple[int, ...]  # channel counts of the three outputs


def _build_fusion_block(in_channels: int, out_channels: int, config: NetworkConfig) -> nn.Module:
    bottleneck = Bottleneck(out_channels // 2, config.activation_class, shortcut=False)
    return C2f(in_channels, out_channels, [bottleneck], config.activation_class)


class PAN(Neck):
    """The YOLOv8 neck: top-down, then bottom-up, joining by concatenation."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.widths = c3, c4, c5 = config.widths[2:]
        self.middle4 = _build_fusion_block(c5 + c4, c4, config)
        self.out3 = _build_fusion_block(c4 + c3, c3, config)
        self.down3 = ConvUnit(c3, c3, 3, 2, config.activation_class)
        self.out4 = _build_fusion_block(c3 + c4, c4, config)
        self.down4 = ConvUnit(c4, c4, 3, 2, config.activation_class)
        self.out5 = _build_fusion_block(c4 + c5, c5, config)

    def forward(self, p3: Tensor, p4: Tensor, p5: Tensor) -> list[Tensor]:
        middle4 = self.middle4(torch.cat([upsample_nearest(p5), p4], 1))
        out3 = self.out3(torch.cat([upsample_nearest(middle4), p3], 1))
        out4 = self.out4(torch.cat([self.down3(out3), middle4], 1))
        return [out3, out4, self.out5(torch.cat([self.down4(out4), p5], 1))]


class WeightedSum(Foldable):
    """BiFPN's fast normalized fusion (FSNB-YOLOv8, equation 6)."""

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))
        self.constants: list[float] = []

    def normalize_weights(self) -> Tensor:
        weights = self.weights.relu()
        return weights / (weights.sum() + 1e-4)

    def forward(self, *features: Tensor) -> Tensor:
        weights: Sequence[Tensor | float] = self.constants or self.normalize_weights().unbind()
        first_term, *other_terms = (feature * weight for feature, weight in zip(features, weights, strict=True))
        return sum(other_terms, first_term)

    def fold_weights(self) -> nn.Module:
        self.constants = self.normalize_weights().tolist()
        return self


class BiFPN(Neck):
    """Top-down, then bottom-up, joining by learned weights, with a direct edge across the middle level."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.widths = c3, c4, c5 = config.widths[2:]
        self.up5 = ConvUnit(c5, c4, activation=config.activation_class)
        self.up4 = ConvUnit(c4, c3, activation=config.activation_class)
        self.down3 = ConvUnit(c3, c4, 3, 2, config.activation_class)
        self.down4 = ConvUnit(c4, c5, 3, 2, config.activation_class)
        self.join_middle4, self.join3, self.join4, self.join5 = map(WeightedSum, (2, 2, 3, 2))
        self.middle4, self.out3, self.out4, self.out5 = (
            _build_fusion_block(width, width, config) for width in (c4, c3, c4, c5)
        )

    def forward(self, p3: Tensor, p4: Tensor, p5: Tensor) -> list[Tensor]:
        middle4 = self.middle4(self.join_middle4(p4, upsample_nearest(self.up5(p5))))
        out3 = self.out3(self.join3(p3, upsample_nearest(self.up4(middle4))))
        out4 = self.out4(self.join4(p4, middle4, self.down3(out3)))
        return [out3, out4, self.out5(self.join5(p5, self.down4(out4)))]


class TopDown(Neck):
    """Adds each level's context to the finer one through a 1x1 that runs at the coarser resolution."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.widths = c3, c4, c5 = config.widths[2:]
        self.up5 = ConvUnit(c5, c4, activation=config.activation_class)
        self.up4 = ConvUnit(c4, c3, activation=config.activation_class)

    def forward(self, p3: Tensor, p4: Tensor, p5: Tensor) -> list[Tensor]:
        out4 = p4 + upsample_nearest(self.up5(p5))
        return [p3 + upsample_nearest(self.up4(out4)), out4, p5]


NECKS: dict[str, Callable[[NetworkConfig], Neck]] = {"pan": PAN, "bifpn": BiFPN, "top-down": TopDown}
