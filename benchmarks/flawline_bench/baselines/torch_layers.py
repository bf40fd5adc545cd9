"""The ADConv and HAM kernels as PyTorch layers, which `torch.compile` treats as opaque operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flawline_kernels.contract import ADConvShape, HAMShape, is_planar, pack_adconv, pack_ham
from flawline_kernels.ops.adconv import launch_adconv
from flawline_kernels.ops.ham import launch_ham
from flawline_train.models.attention import HAM
from flawline_train.models.downsample import ADConv


def replace_with_kernels(network: nn.Module) -> int:
    """Replace each ADConv and HAM of a fused network that is still on the CPU. Return their number."""
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, ADConv | HAM)]
    for name, layer in layers:
        network.set_submodule(name, KernelLayer(layer))
    return len(layers)


class KernelLayer(nn.Module):
    def __init__(self, layer: ADConv | HAM) -> None:
        super().__init__()
        self.dilation = layer.dilated.dilation[0] if isinstance(layer, ADConv) else None
        pack_weights = pack_adconv if isinstance(layer, ADConv) else pack_ham
        for name, weights in pack_weights(*(parameter.half().numpy() for parameter in layer.parameters())).items():
            self.register_buffer(name, torch.from_numpy(weights))

    def forward(self, x: Tensor) -> Tensor:
        weights = list(self.buffers())
        return run_ham(x, weights) if self.dilation is None else run_adconv(x, weights, self.dilation)


@torch.library.custom_op("flawline::adconv", mutates_args=())
def run_adconv(x: Tensor, weights: list[Tensor], dilation: int) -> Tensor:
    return _launch_kernel(launch_adconv, _get_adconv_shape(x, weights, dilation), x, weights)


@torch.library.custom_op("flawline::ham", mutates_args=())
def run_ham(x: Tensor, weights: list[Tensor]) -> Tensor:
    return _launch_kernel(launch_ham, HAMShape(*x.shape), x, weights)


run_adconv.register_fake(lambda x, weights, dilation: _allocate_output(_get_adconv_shape(x, weights, dilation), x))
run_ham.register_fake(lambda x, weights: _allocate_output(HAMShape(*x.shape), x))


def _get_adconv_shape(x: Tensor, weights: list[Tensor], dilation: int) -> ADConvShape:
    batch_size, channels, height, width = x.shape
    return ADConvShape(batch_size, channels, height, width, len(weights[0]), dilation)


def _allocate_output(shape: ADConvShape | HAMShape, x: Tensor) -> Tensor:
    return torch.empty(shape.output_shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _launch_kernel(launcher: Callable[..., None], shape: Any, x: Tensor, weights: list[Tensor]) -> Tensor:
    x = x.contiguous(memory_format=torch.contiguous_format if is_planar(x.shape[1]) else torch.channels_last)
    output, workspace = _allocate_output(shape, x), x.new_empty(shape.workspace_bytes, dtype=torch.uint8)
    inputs = [tensor.data_ptr() for tensor in (x, *weights)]
    launcher(shape, inputs, output.data_ptr(), workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)
    return output
