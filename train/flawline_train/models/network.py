"""The detector: backbone, neck, attention and head."""

import copy

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from flawline.imaging.geometry import Size
from flawline_train.losses.boxes import BOX_LOSSES
from flawline_train.models.attention import ATTENTIONS
from flawline_train.models.blocks import BLOCKS
from flawline_train.models.config import ACTIVATIONS, NetworkConfig, check_choice
from flawline_train.models.downsample import DOWNSAMPLES
from flawline_train.models.heads import HEADS, Head
from flawline_train.models.layers import SPPF, fold_recursively
from flawline_train.models.necks import NECKS, Neck

STRIDES = (8, 16, 32)

# Maps each NetworkConfig slot to its accepted values.
SLOTS: dict[str, list[str]] = {
    "activation": list(ACTIVATIONS),
    "downsample": list(DOWNSAMPLES),
    "block": list(BLOCKS),
    "attention": list(ATTENTIONS),
    "neck": list(NECKS),
    "head": list(HEADS),
    "box_loss": list(BOX_LOSSES),
}


class Backbone(nn.Module):
    def __init__(self, config: NetworkConfig, channels: int) -> None:
        super().__init__()
        downsample, block = DOWNSAMPLES[config.downsample], BLOCKS[config.block]
        self.stem = downsample(channels, config.widths[0], config)
        self.stage2, self.stage3, self.stage4, self.stage5 = (
            nn.Sequential(downsample(in_channels, out_channels, config), block(out_channels, depth, config))
            for in_channels, out_channels, depth in zip(config.widths, config.widths[1:], config.depths, strict=False)
        )
        self.context = SPPF(config.widths[-1], config.activation_class)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        p3 = self.stage3(self.stage2(self.stem(images)))
        p4 = self.stage4(p3)
        return p3, p4, self.context(self.stage5(p4))


class Network(nn.Module):
    """Accepts images of shape (batch, channels, height, width) in 0..1, and returns `box_logits` and `class_logits`."""

    def __init__(self, backbone: nn.Module, neck: Neck, attention: list[nn.Module], head: Head) -> None:
        super().__init__()
        self.backbone, self.neck, self.attention, self.head = backbone, neck, nn.ModuleList(attention), head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.neck(*self.backbone(images))
        return self.head([attention(x) for attention, x in zip(self.attention, features, strict=True)])

    def build_fused_copy(self) -> "Network":
        """Return a copy for inference, with norms and training-time branches folded into the convolutions."""
        network = copy.deepcopy(self).eval()
        with torch.no_grad():
            fold_recursively(network)
        return network.eval().requires_grad_(False)


def check_config(config: NetworkConfig) -> NetworkConfig:
    for slot, choices in SLOTS.items():
        check_choice(slot, getattr(config, slot), choices)
    return config


def build_network(config: NetworkConfig, class_count: int, channels: int) -> Network:
    neck = NECKS[check_config(config).neck](config)
    attention = [ATTENTIONS[config.attention](width) for width in neck.widths]
    return Network(Backbone(config, channels), neck, attention, HEADS[config.head](neck.widths, class_count, config))


def measure_complexity(
    config: NetworkConfig, class_count: int, channels: int, size: Size = (640, 640)
) -> tuple[int, float]:
    """Return the fused network's parameter count, and its GFLOPs (two for each multiply-add) on one image."""
    network = build_network(config, class_count, channels).build_fused_copy().to("meta")
    with FlopCounterMode(display=False) as counter:
        network(torch.empty(1, channels, size[1], size[0], device="meta"))
    return sum(parameter.numel() for parameter in network.parameters()), counter.get_total_flops() / 1e9
