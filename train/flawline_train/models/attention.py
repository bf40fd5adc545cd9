"""Attention on each of the neck's outputs. Each is built from its channel count and preserves the input shape."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flawline_train.models.layers import ConvUnit, pool_global_average


class HAM(nn.Module):
    """A spatial gate and a channel gate, both from the same input (YOLOv8-AHF, equations 1 to 3)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        self.squeeze = nn.Conv2d(channels, channels // 8, 1, bias=False)
        self.excite = nn.Conv2d(channels // 8, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        spatial = self.spatial(torch.cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], 1))
        channel = self.excite(self.squeeze(pool_global_average(x)).relu())
        return x * spatial.sigmoid() * channel.sigmoid()


class CoordinateAttention(nn.Module):
    """One gate for each row and channel, and one for each column and channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // 32)
        self.shared = nn.Sequential(nn.Conv2d(channels, hidden_channels, 1), nn.Hardswish())
        self.rows, self.columns = nn.Conv2d(hidden_channels, channels, 1), nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.shared(x.mean(3, keepdim=True)), self.shared(x.mean(2, keepdim=True))
        return x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid()


class GAM(nn.Module):
    """Global attention: a channel gate, then a spatial one, neither pooled."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 4
        self.channel = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), nn.ReLU(), nn.Conv2d(hidden_channels, channels, 1)
        )
        self.spatial = nn.Sequential(
            ConvUnit(channels, hidden_channels, 7, activation=nn.ReLU),
            ConvUnit(hidden_channels, channels, 7, activation=nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channel(x).sigmoid()
        return x * self.spatial(x).sigmoid()


class EMA(nn.Module):
    """Efficient multi-scale attention: in each group of channels, a 1x1 and a 3x3 branch weight each other."""

    GROUPS = 8

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = channels // self.GROUPS
        self.narrow = nn.Conv2d(self.width, self.width, 1)
        self.wide = nn.Conv2d(self.width, self.width, 3, padding=1)
        self.norm = nn.InstanceNorm2d(self.width, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.width, x.shape[2], x.shape[3])
        rows, columns = self.narrow(groups.mean(3, keepdim=True)), self.narrow(groups.mean(2, keepdim=True))
        narrow, wide = self.norm(groups * rows.sigmoid() * columns.sigmoid()), self.wide(groups)
        cross_attention = pool_global_average(narrow).softmax(1) * wide + pool_global_average(wide).softmax(1) * narrow
        return (groups * cross_attention.sum(1, keepdim=True).sigmoid()).reshape(x.shape)


class BAM(nn.Module):
    """Bottleneck attention: the sum of a channel map and a dilated spatial map gates a residual."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(4, channels // 16)
        self.channel = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), nn.ReLU(), nn.Conv2d(hidden_channels, channels, 1)
        )
        self.spatial = nn.Sequential(
            ConvUnit(channels, hidden_channels, activation=nn.ReLU),
            *(ConvUnit(hidden_channels, hidden_channels, 3, activation=nn.ReLU, dilation=4) for _ in range(2)),
            nn.Conv2d(hidden_channels, 1, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + x * (self.channel(pool_global_average(x)) + self.spatial(x)).sigmoid()


ATTENTIONS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "ham": HAM,
    "ca": CoordinateAttention,
    "gam": GAM,
    "ema": EMA,
    "bam": BAM,
}
