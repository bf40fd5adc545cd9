"""Optimized baseline loops that run the same network on a GPU without flawline's pipeline."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from flawline.backends.cuda.engine import Engine
from flawline.errors import require_extra
from flawline.imaging.frames import convert_to_model_pixels, convert_to_network_input
from flawline.imaging.windows import Window
from flawline.inference.golden import Golden
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import BoxLogitRows, Decoder
from flawline.tasks.detection.tile_merge import merge_windows
from flawline_bench.baselines.torch_engine import move_to_gpu
from flawline_bench.harness.runners import Runner, check_logits
from flawline_train.models import Network


class Loop(Runner):
    """Processes one frame at a time: letterbox, network, then decoding and NMS on the host."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._decode = manifest, Decoder(manifest)

    def __call__(self, frame: np.ndarray) -> int:
        window = self._create_window(frame)
        return len(merge_windows([window], [self._decode(*self.compute_logits(frame))]).boxes)

    def compute_logits(self, frame: np.ndarray) -> tuple[np.ndarray | BoxLogitRows, np.ndarray]:
        """Return the box and class logits, which are valid until the next call."""
        pixels, letterbox = convert_to_model_pixels(frame, self._manifest), self._create_window(frame).letterbox
        if letterbox.frame_size != letterbox.input_size:
            pixels = letterbox.resize_and_pad(pixels, self._manifest.full_scale)
        return self._run_network(pixels)

    def check_parity(self, golden: Golden) -> float:
        """Return the logit error. Each frame runs twice: a compiled loop replays its graph only from the third call."""
        logits = [np.array(self.compute_logits(frame)[1], np.float32) for frame in golden.frames * 2]
        return check_logits(np.stack(logits), np.tile(golden.class_logits, (2, 1, 1)), "fp16")

    @abstractmethod
    def _run_network(self, pixels: np.ndarray) -> tuple[np.ndarray | BoxLogitRows, np.ndarray]: ...

    def _create_window(self, frame: np.ndarray) -> Window:
        return Window.from_full_frame((frame.shape[1], frame.shape[0]), self._manifest.input_size)


class TorchLoop(Loop):
    """FP16 and channels-last, with a pinned upload and scaling on the GPU. With `use_compile`, it is a CUDA graph."""

    def __init__(self, network: Network, manifest: Manifest, use_compile: bool = True) -> None:
        super().__init__(manifest)
        fused_network, full_scale = move_to_gpu(network.build_fused_copy()), manifest.full_scale

        def forward(pixels: Tensor) -> tuple[Tensor, Tensor]:
            images = (pixels.float().flip(-1) / full_scale).half()[None].permute(0, 3, 1, 2)
            box_logits, class_logits = fused_network(images)
            return box_logits[0], class_logits[0].float()  # NumPy is slow at FP16

        self._forward: Callable[[Tensor], tuple[Tensor, Tensor]] = forward
        if use_compile:
            self._forward = torch.compile(forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
        dtype = torch.uint8 if manifest.bit_depth == 8 else torch.uint16
        self._pinned_input = torch.empty(*manifest.input_size[::-1], manifest.channels, dtype=dtype).pin_memory()

    @torch.no_grad()
    def _run_network(self, pixels: np.ndarray) -> tuple[BoxLogitRows, np.ndarray]:
        np.copyto(self._pinned_input.numpy(), np.atleast_3d(pixels))
        box_logits, class_logits = self._forward(self._pinned_input.cuda(non_blocking=True))
        return _DeviceRows(box_logits), class_logits.cpu().numpy()


class _DeviceRows:
    """Copies only the indexed rows to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, anchor_indices: np.ndarray) -> np.ndarray:
        return self._tensor[torch.from_numpy(anchor_indices).cuda()].cpu().numpy()


class PyCudaLoop(Loop):
    """The loop of the TensorRT tutorials: scale on the host, upload, enqueue, download all logits, sync."""

    def __init__(self, load_engine: Callable[[], Engine], manifest: Manifest, device_index: int = 0) -> None:
        super().__init__(manifest)
        with require_extra("pycuda"):
            import pycuda.driver as cuda
        cuda.init()
        self._cuda, self._context = cuda, cuda.Device(device_index).retain_primary_context()
        with self._activate_context():
            self._engine = engine = load_engine()
            self._executor, self._stream = engine.create_executor(), cuda.Stream()
            self._host_buffers = [cuda.pagelocked_empty(engine.input_shape, engine.input_dtype)]
            self._host_buffers += [cuda.pagelocked_empty(shape, engine.output_dtype) for shape in engine.output_shapes]
            self._device_buffers = [cuda.mem_alloc(array.nbytes) for array in self._host_buffers]

    def close(self) -> None:
        with self._activate_context():
            self._executor.close()
            self._engine.close()
            for allocation in self._device_buffers:
                allocation.free()

    def _run_network(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (images, box_logits, class_logits), cuda, stream = self._host_buffers, self._cuda, self._stream
        images[0] = convert_to_network_input(pixels, self._manifest.full_scale)
        with self._activate_context():
            cuda.memcpy_htod_async(self._device_buffers[0], images, stream)
            self._executor.enqueue(stream.handle, *map(int, self._device_buffers))
            cuda.memcpy_dtoh_async(box_logits, self._device_buffers[1], stream)
            cuda.memcpy_dtoh_async(class_logits, self._device_buffers[2], stream)
            stream.synchronize()
        return box_logits[0], class_logits[0]

    @contextmanager
    def _activate_context(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            self._cuda.Context.pop()
