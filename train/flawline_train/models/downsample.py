"""The backbone's stride-2 layers. Each is built from (input channels, output channels, config)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flawline_train.models.config import NetworkConfig
from flawline_train.models.layers import ConvUnit, Foldable, build_batch_norm, fold_norm, pool_global_average


def build_strided_conv(in_channels: int, out_channels: int, config: NetworkConfig) -> nn.Module:
    return ConvUnit(in_channels, out_channels, 3, 2, config.activation_class)


class ADConv(Foldable):
    """A dilated convolution, then a depthwise separable one (YOLOv8-AHF, section 3.1). The plugin hard-codes SiLU."""

    def __init__(self, in_channels: int, out_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.dilated = nn.Conv2d(in_channels, out_channels, 3, 2, config.dilation, config.dilation, bias=False)
        self.depthwise = nn.Conv2d(out_channels, out_channels, 3, 1, 1, groups=out_channels, bias=False)
        self.pointwise = nn.Conv2d(out_channels, out_channels, 1, bias=False)
        self.norm: nn.Module = build_batch_norm(out_channels)
        # With no norm between the convolutions, the default initialization shrinks the variance below the norm's eps.
        for conv in (self.dilated, self.depthwise, self.pointwise):
            nn.init.kaiming_uniform_(conv.weight, nonlinearity="linear")

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.norm(self.pointwise(self.depthwise(self.dilated(x)))))

    def fold_weights(self) -> nn.Module:
        self.pointwise, self.norm = fold_norm(self.pointwise, self.norm), nn.Identity()
        return self


class SPDConv(Foldable):
    """Space to depth, then a stride-1 convolution (FSNB-YOLOv8, section 3.3)."""

    def __init__(self, in_channels: int, out_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.unit = ConvUnit(4 * in_channels, out_channels, 3, 1, config.activation_class)

    def forward(self, x: Tensor) -> Tensor:
        return self.unit(nn.functional.pixel_unshuffle(x, 2))

    def fold_weights(self) -> nn.Module:
        """The pair equals one 6x6 convolution at stride 2."""
        stride1_conv = self.unit.conv
        stride2_conv = nn.Conv2d(stride1_conv.in_channels // 4, stride1_conv.out_channels, 6, 2, 2)
        stride2_conv.weight = nn.Parameter(nn.functional.pixel_shuffle(stride1_conv.weight, 2))
        stride2_conv.bias = stride1_conv.bias
        self.unit.conv = stride2_conv
        return self.unit


class GSConv(nn.Module):
    """Half the channels from a dense convolution, half from a depthwise one on those, interleaved."""

    def __init__(self, in_channels: int, out_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.dense = ConvUnit(in_channels, half_channels, 3, 2, config.activation_class)
        self.cheap = ConvUnit(half_channels, half_channels, 5, 1, config.activation_class, groups=half_channels)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense(x)
        return torch.stack([dense, self.cheap(dense)], 2).flatten(1, 2)


class DyConv(nn.Module):
    """Dynamic convolution: each image uses its own weighted sum of four 3x3 kernels."""

    EXPERTS = 4

    def __init__(self, in_channels: int, out_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.hidden = max(in_channels // 4, 8)
        self.kernels = nn.Parameter(torch.randn(self.EXPERTS, out_channels, 9, in_channels) / (9 * in_channels) ** 0.5)
        self.summary = nn.Sequential(nn.Linear(in_channels, self.hidden), nn.ReLU())
        self.expert_gate = nn.Linear(self.hidden, self.EXPERTS)
        self.finish = nn.Sequential(build_batch_norm(out_channels), config.activation_class())

    def mix_kernels(self, pooled_features: Tensor) -> Tensor:
        """Return each image's kernel, with shape (batch, out_channels, 9, in_channels)."""
        expert_weights = self.expert_gate(pooled_features).softmax(1)
        return (expert_weights @ self.kernels.flatten(1)).unflatten(1, self.kernels.shape[1:])

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.mix_kernels(self.summary(pool_global_average(x).flatten(1)))
        # A matrix product over patches exports with a dynamic batch size; a grouped convolution would make it static.
        padded = nn.functional.pad(x, (1, 1, 1, 1))
        slices = (slice(0, -2, 2), slice(1, -1, 2), slice(2, None, 2))
        patches = torch.cat([padded[:, :, rows, columns] for rows in slices for columns in slices], 1)
        return self.finish((kernel.flatten(2) @ patches.flatten(2)).unflatten(2, patches.shape[2:]))


class ODConv(DyConv):
    """Omni-dimensional dynamic convolution: also gates the kernel's positions, inputs and outputs."""

    def __init__(self, in_channels: int, out_channels: int, config: NetworkConfig) -> None:
        super().__init__(in_channels, out_channels, config)
        self.gates = nn.ModuleList(nn.Linear(self.hidden, count) for count in (out_channels, 9, in_channels))

    def mix_kernels(self, pooled_features: Tensor) -> Tensor:
        output_gate, position_gate, input_gate = (2 * gate(pooled_features).sigmoid() for gate in self.gates)
        kernel = super().mix_kernels(pooled_features)
        return kernel * output_gate[:, :, None, None] * position_gate[:, None, :, None] * input_gate[:, None, None]


DOWNSAMPLES: dict[str, Callable[[int, int, NetworkConfig], nn.Module]] = {
    "conv": build_strided_conv,
    "adconv": ADConv,
    "spdconv": SPDConv,
    "gsconv": GSConv,
    "dyconv": DyConv,
    "odconv": ODConv,
}
