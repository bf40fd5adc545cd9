"""PyTorch reference layers, with the arguments of the equivalent kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from flawline_kernels.contract import ADConvShape, HAMShape, is_planar, pack_adconv, pack_ham
from flawline_kernels.ops.adconv import launch_adconv
from flawline_kernels.ops.ham import launch_ham
from flawline_kernels.ops.tilings import Tiling, get_candidate_tilings
from flawline_train.models.architectures import get_network_config
from flawline_train.models.attention import HAM
from flawline_train.models.config import NetworkConfig
from flawline_train.models.downsample import ADConv

# The limit on `ReferenceLayer.compute_relative_error`. ADConv rounds to FP16 four times;
# FP16 accumulation or a missing term would far exceed it.
TOLERANCE = 4e-3

Shape = ADConvShape | HAMShape


def get_ahf_layer_shapes(size: int) -> list[Shape]:
    """Return AHF's layer shapes for one `size` x `size` image, with the first layer for both 1 and 3 channels."""
    config = get_network_config("ahf")
    levels = [(width, size >> level) for level, width in enumerate(config.widths, 1)]  # each ADConv's output
    inputs = [(1, size), (3, size), *levels[:-1]]
    return [
        *(
            ADConvShape(1, in_channels, edge_length, edge_length, out_channels, config.dilation)
            for (in_channels, edge_length), (out_channels, _) in zip(inputs, [levels[0], *levels], strict=True)
        ),
        *(HAMShape(1, width, edge_length, edge_length) for width, edge_length in levels[2:]),
    ]


def format_layer_label(shape: Shape) -> str:
    name = (
        f"HAM {shape.channels}" if isinstance(shape, HAMShape) else f"ADConv {shape.in_channels}-{shape.out_channels}"
    )
    return f"{name} on {shape.width}x{shape.height}"


@dataclass(frozen=True)
class ReferenceLayer:
    """Seeded weights and activations that are exactly representable in FP16."""

    shape: Shape

    @cached_property
    def module(self) -> nn.Module:
        shape = self.shape
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if isinstance(shape, HAMShape):
                module: nn.Module = HAM(shape.channels)
            else:
                config = NetworkConfig(dilation=shape.dilation)
                module = ADConv(shape.in_channels, shape.out_channels, config).eval().fold_weights()
            for weights in module.parameters():  # large enough that attention gates and biases affect the output
                nn.init.normal_(weights, std=weights[0].numel() ** -0.5)
        return module.half().float().eval().requires_grad_(False)

    @cached_property
    def activations(self) -> torch.Tensor:
        """NCHW. Each image has its own channel means, to expose an attention gate taken from another image."""
        generator = torch.Generator().manual_seed(1)
        means = torch.randn(*self.shape.input_shape[:2], 1, 1, generator=generator)
        return (0.7 * (means + torch.randn(self.shape.input_shape, generator=generator))).half().float()

    @cached_property
    def expected(self) -> np.ndarray:
        """NHWC, computed in FP32 on the CPU."""
        return self.module(self.activations).permute(0, 2, 3, 1).numpy()

    @property
    def tilings(self) -> tuple[Tiling, ...]:
        if isinstance(self.shape, HAMShape):
            return get_candidate_tilings(self.shape.channels)
        return get_candidate_tilings(self.shape.in_channels, self.shape.out_channels)

    def pack_kernel_inputs(self) -> list[np.ndarray]:
        """Return the activations and weights in the kernels' layout."""
        pack_weights = pack_ham if isinstance(self.shape, HAMShape) else pack_adconv
        weights = pack_weights(*(parameter.half().numpy() for parameter in self.module.parameters()))
        activations = self.activations if is_planar(self.shape.input_shape[1]) else self.activations.permute(0, 2, 3, 1)
        return [activations.half().contiguous().numpy(), *weights.values()]

    def launch_layer_kernels(
        self, inputs: Sequence[int], output: int, workspace: int, stream: int, tiling: Tiling | None
    ) -> None:
        if isinstance(self.shape, HAMShape):
            launch_ham(self.shape, inputs, output, workspace, stream, tiling)
        else:
            launch_adconv(self.shape, inputs, output, workspace, stream, tiling)

    def compute_relative_error(self, output: np.ndarray) -> float:
        """Return the maximum error relative to |expected| + RMS(expected), or NaN if `output` contains one."""
        scale = np.abs(self.expected) + np.sqrt(np.mean(self.expected**2))
        return float(np.max(np.abs(output - self.expected) / scale))
