"""The backbone's stages. Each is built from (channels, depth, config) and preserves the input shape."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flawline_train.models.config import NetworkConfig
from flawline_train.models.layers import Activation, ConvUnit, Foldable


class Bottleneck(nn.Module):
    def __init__(self, channels: int, activation: Activation, shortcut: bool = True) -> None:
        super().__init__()
        self.pair = nn.Sequential(*(ConvUnit(channels, channels, 3, 1, activation) for _ in range(2)))
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return x + self.pair(x) if self.shortcut else self.pair(x)


class FasterBlock(nn.Module):
    """FasterNet's block: a 3x3 on a quarter of the channels, then two 1x1s (FSNB-YOLOv8, section 3.2)."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.shares = [channels // 4, channels - channels // 4]
        self.partial = nn.Conv2d(self.shares[0], self.shares[0], 3, 1, 1, bias=False)
        self.expand = ConvUnit(channels, 2 * channels, activation=activation)
        self.project = nn.Conv2d(2 * channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        convolved, passthrough = x.split(self.shares, 1)
        return x + self.project(self.expand(torch.cat([self.partial(convolved), passthrough], 1)))


class C2f(nn.Module):
    """Splits the channels, chains `units` on one half, and merges every intermediate result."""

    def __init__(self, in_channels: int, out_channels: int, units: list[nn.Module], activation: Activation) -> None:
        super().__init__()
        self.halves = [out_channels // 2] * 2
        self.enter = ConvUnit(in_channels, out_channels, activation=activation)
        self.units = nn.ModuleList(units)
        self.merge = ConvUnit((2 + len(units)) * out_channels // 2, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        features = list(self.enter(x).split(self.halves, 1))
        for unit in self.units:
            features.append(unit(features[-1]))
        return self.merge(torch.cat(features, 1))


class BranchedConv(Foldable):
    """Parallel 3x3 and 1x1 convolutions. The 1x1 folds into the center of the 3x3 kernel, as in RepVGG."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvUnit(channels, channels, 3, activation=nn.Identity)
        self.centre = ConvUnit(channels, channels, 1, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + self.centre(x)

    def fold_weights(self) -> nn.Module:
        conv3x3, conv1x1 = self.wide.conv, self.centre.conv
        assert conv3x3.bias is not None and conv1x1.bias is not None
        conv3x3.weight.data[:, :, 1:2, 1:2] += conv1x1.weight.data
        conv3x3.bias.data += conv1x1.bias.data
        return self.wide


class ResidualPair(nn.Module):
    """Two dense 3x3s and a shortcut. Runtimes fuse the sum and the activation into the second."""

    def __init__(self, first: nn.Module, second: nn.Module, activation: Activation) -> None:
        super().__init__()
        self.first, self.second, self.activation = first, second, activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.second(self.activation(self.first(x))))


def build_c2f_stage(channels: int, depth: int, config: NetworkConfig) -> nn.Module:
    units: list[nn.Module] = [Bottleneck(channels // 2, config.activation_class) for _ in range(depth)]
    return C2f(channels, channels, units, config.activation_class)


def build_faster_stage(channels: int, depth: int, config: NetworkConfig) -> nn.Module:
    units: list[nn.Module] = [FasterBlock(channels // 2, config.activation_class) for _ in range(depth)]
    return C2f(channels, channels, units, config.activation_class)


def build_residual_stage(channels: int, depth: int, config: NetworkConfig) -> nn.Module:
    def build_conv() -> nn.Module:
        return ConvUnit(channels, channels, 3, activation=nn.Identity)

    return nn.Sequential(*(ResidualPair(build_conv(), build_conv(), config.activation_class) for _ in range(depth)))


def build_branched_stage(channels: int, depth: int, config: NetworkConfig) -> nn.Module:
    pairs = (
        ResidualPair(BranchedConv(channels), BranchedConv(channels), config.activation_class) for _ in range(depth)
    )
    return nn.Sequential(*pairs)


BLOCKS: dict[str, Callable[[int, int, NetworkConfig], nn.Module]] = {
    "c2f": build_c2f_stage,
    "faster": build_faster_stage,
    "residual": build_residual_stage,
    "branched": build_branched_stage,
}
