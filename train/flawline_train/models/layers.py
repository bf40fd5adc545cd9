"""The convolution unit that all blocks use, and folding for deployment."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

Activation = type[nn.Module]


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


class Foldable(nn.Module):
    """A module with a faster form that is equivalent in evaluation mode."""

    def fold_weights(self) -> nn.Module:
        """Return that form, which may be this module modified in place. Its children are already folded."""
        raise NotImplementedError


def fold_recursively(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        setattr(module, name, fold_recursively(child))
    return module.fold_weights() if isinstance(module, Foldable) else module


class ConvUnit(Foldable):
    """Convolution, batch norm and activation: the papers' CBS block."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        activation: Activation = nn.SiLU,
        groups: int = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2 * dilation, dilation, groups, bias=False
        )
        self.norm: nn.Module = build_batch_norm(out_channels)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    def fold_weights(self) -> nn.Module:
        self.conv, self.norm = fold_norm(self.conv, self.norm), nn.Identity()
        return self


def fold_norm(conv: nn.Conv2d, norm: nn.Module) -> nn.Conv2d:
    return fuse_conv_bn_eval(conv, norm) if isinstance(norm, nn.BatchNorm2d) else conv


def upsample_nearest(x: Tensor) -> Tensor:
    return nn.functional.interpolate(x, scale_factor=2.0, mode="nearest")


def pool_global_average(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


class SPPF(nn.Module):
    """Max pooling over 5, 9 and 13 cells, as three chained pools."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.reduce = ConvUnit(channels, channels // 2, activation=activation)
        self.merge = ConvUnit(channels * 2, channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.reduce(x)]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        return self.merge(torch.cat(pooled, 1))
