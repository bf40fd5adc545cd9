"""The PyTorch network as an engine, to run and time the GPU pipeline without TensorRT."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from flawline.bundles.bundle import Bundle
from flawline.common.config import check_settings
from flawline.errors import BackendError, ModelError
from flawline.manifest import Manifest, Precision
from flawline.tasks.detection.decode import build_anchor_grid
from flawline_bench.baselines.torch_layers import replace_with_kernels
from flawline_train.models import Network, NetworkConfig, build_network

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


class TorchEngine:
    """An `Engine` in FP16 and channels-last. With `use_kernels`, ADConv and HAM run on flawline's kernels."""

    precision: Precision = "fp16"
    input_dtype: np.dtype = np.dtype(np.float16)
    output_dtype: np.dtype = input_dtype

    def __init__(
        self,
        network: Network,
        manifest: Manifest,
        batch_size: int = 1,
        use_kernels: bool = True,
        use_compile: bool = False,
    ) -> None:
        fused_network = network.build_fused_copy()
        layer_count = replace_with_kernels(fused_network) if use_kernels else 0
        forward: Forward = move_to_gpu(fused_network)
        self._forward: Forward | None = (
            torch.compile(forward, fullgraph=True, dynamic=False) if use_compile else forward
        )
        self.name = f"{'compiled ' if use_compile else ''}PyTorch fp16 with {layer_count or 'no'} kernel layers"
        width, height = manifest.input_size
        anchor_count = len(build_anchor_grid(manifest.input_size, manifest.strides))
        self.input_shape: tuple[int, int, int, int] = batch_size, manifest.channels, height, width
        self.output_shapes: tuple[tuple[int, ...], tuple[int, ...]] = (
            (batch_size, anchor_count, 4 * manifest.box_bins),
            (batch_size, anchor_count, len(manifest.classes)),
        )

    def create_executor(self) -> "TorchExecutor":
        assert self._forward
        return TorchExecutor(self._forward, (self.input_shape, *self.output_shapes), self.name)

    def close(self) -> None:
        self._forward = None


class TorchExecutor:
    """Allocates activations from its own memory pool, which lives as long as the captured CUDA graph.

    PyTorch is unaware of the capture, and would otherwise free memory that the graph still uses.
    """

    def __init__(self, forward: Forward, shapes: tuple[tuple[int, ...], ...], name: str) -> None:
        self._forward, self._shapes, self._name = forward, shapes, name
        self._tensors: list[Tensor] = []
        self._pool = torch.cuda.MemPool()

    def enqueue(self, stream: int, images: int, box_logits: int, class_logits: int) -> None:
        try:
            if not self._tensors:
                self._tensors = list(map(_wrap_device_pointer, (images, box_logits, class_logits), self._shapes))
                self._run_network(stream)  # compiles and autotunes outside the pool, which would retain scratch memory
            # Enter the pool before the stream: recent PyTorch cannot enter a pool during an external capture.
            with torch.cuda.use_mem_pool(self._pool):
                self._run_network(stream)
        except RuntimeError as error:
            raise BackendError(f"{self._name} failed: {' '.join(str(error).split())}") from error

    def close(self) -> None:
        del self._tensors, self._pool

    def _run_network(self, stream: int) -> None:
        images, *outputs = self._tensors
        with torch.no_grad(), torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            for output, result in zip(outputs, self._forward(images), strict=True):
                output.copy_(result)


def move_to_gpu(module: nn.Module) -> nn.Module:
    """Apply PyTorch's fastest settings. The conversion runs on the CPU, so no work stays queued on another stream."""
    torch.backends.cudnn.benchmark = True
    return module.to(dtype=torch.float16, memory_format=torch.channels_last).cuda()  # type: ignore[call-overload]


def read_network(bundle: Bundle) -> Network:
    """Rebuild the fused network that `bundle` was exported from."""
    import onnx

    from flawline.bundles import onnx_graph

    manifest = bundle.manifest
    config = check_settings(NetworkConfig, manifest.network, bundle.path)
    network = build_network(config, len(manifest.classes), manifest.channels).build_fused_copy()
    weights = onnx_graph.get_initializer_arrays(
        onnx_graph.remove_quantizers(onnx.load_from_string(bundle.read_verified_file()))
    )
    for name, parameter in network.named_parameters():
        if name in weights and weights[name].shape == parameter.shape:
            parameter.copy_(torch.tensor(weights[name]))
        elif parameter is not network.head.bin_steps:
            raise ModelError(f"the graph has no weight {name}", path=bundle.path, hint="pass the model's checkpoint")
    return network


def _wrap_device_pointer(pointer: int, shape: tuple[int, ...]) -> Tensor:
    interface = {"version": 2, "shape": shape, "typestr": "<f2", "data": (pointer, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
