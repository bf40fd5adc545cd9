"""The protocols through which the GPU backend runs a network. Streams and device pointers are integers."""

from typing import Protocol

import numpy as np

from flawline.manifest import Precision


class Executor(Protocol):
    """One slot's execution context. Every call passes the same stream and pointers, from one thread at a time."""

    def enqueue(self, stream: int, images: int, box_logits: int, class_logits: int) -> None:
        """Enqueue one inference on `stream`, or raise BackendError. Tensors are contiguous, in ONNX axis order.

        The first call may be slow. Later calls are captured into a CUDA graph, and must not allocate or synchronize.
        """

    def close(self) -> None:
        """Called once the stream is idle, before the engine is closed."""


class Engine(Protocol):
    """A network of fixed shape, loaded on the current device."""

    name: str  # for log messages, such as "TensorRT-RTX 1.7 fp16 with 8 plugins"
    precision: Precision
    input_shape: tuple[int, int, int, int]  # batch, channels, height, width
    output_shapes: tuple[tuple[int, ...], tuple[int, ...]]  # of box_logits and class_logits
    input_dtype: np.dtype  # float16 or float32
    output_dtype: np.dtype  # of both outputs; float16 or float32

    def create_executor(self) -> Executor: ...

    def close(self) -> None: ...
