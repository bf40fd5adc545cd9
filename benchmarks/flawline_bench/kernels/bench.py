"""Times one layer as flawline's kernels and as PyTorch's unfused cuDNN calls, each replayed from a CUDA graph."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import numpy as np
import torch
from cupy.cuda import runtime

from flawline.backends.cuda import resources
from flawline_bench.baselines.torch_engine import move_to_gpu
from flawline_bench.harness.timing import create_schedule, time_interleaved
from flawline_bench.kernels.layers import ReferenceLayer
from flawline_kernels.ops.tilings import Tiling

Replay = Callable[[], object]  # enqueues a graph on the benchmark's stream


class LayerBenchmark:
    """Each graph contains `run_count` runs of the layer, to amortize its launch and synchronization.

    The caches are therefore warm, as in a network, where the previous layer has just written the input.
    """

    def __init__(
        self, layer: ReferenceLayer, run_count: int, context: resources.Context, exit_stack: ExitStack
    ) -> None:
        self._layer, self._run_count, self._context, self._exit_stack = layer, run_count, context, exit_stack
        self._stream = resources.create_stream()
        exit_stack.callback(context.release_resource, runtime.streamDestroy, self._stream)
        self._inputs = [self._upload_array(array) for array in layer.pack_kernel_inputs()]
        self._output = self._upload_array(np.zeros(layer.expected.shape, np.float16))
        workspace_bytes = layer.shape.workspace_bytes
        self._workspace = workspace_bytes and self._upload_array(np.zeros(workspace_bytes, np.uint8))

    def measure_error(self, tiling: Tiling) -> float:
        """Run once on NaN-filled buffers, so that a previous tiling's output cannot mask a missing write."""
        expected = self._layer.expected
        for pointer, nbytes in (self._output, 2 * expected.size), (self._workspace, self._layer.shape.workspace_bytes):
            if nbytes:
                runtime.memsetAsync(pointer, 0xFF, nbytes, self._stream)
        self._launch_layer(tiling)
        return self._layer.compute_relative_error(
            resources.download_to_host(self._output, expected.shape, np.dtype(np.float16), self._stream)
        )

    def capture_kernel(self, tiling: Tiling) -> Replay:
        """Call `measure_error` first, which loads the kernels."""
        graph = resources.capture_cuda_graph(self._stream, partial(self._launch_layer, tiling, self._run_count))
        self._exit_stack.callback(self._context.release_resource, runtime.graphExecDestroy, graph)
        return partial(runtime.graphLaunch, graph, self._stream)

    def capture_cudnn(self) -> tuple[Replay, float]:
        """Return the replay and the error of the layer in FP16 and channels-last, with cuDNN's autotuned algorithms."""
        module = move_to_gpu(copy.deepcopy(self._layer.module))
        activations = self._layer.activations.to(torch.float16, memory_format=torch.channels_last).cuda()
        stream, graph = torch.cuda.ExternalStream(self._stream), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            output = module(activations).permute(0, 2, 3, 1).cpu().numpy()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(self._run_count):
                module(activations)

        def replay_graph(keep_alive: object = (module, activations)) -> None:  # the graph has no references to these
            with torch.cuda.stream(stream):
                graph.replay()

        return replay_graph, self._layer.compute_relative_error(output)

    def measure_microseconds(self, replays: Mapping[str, Replay], seconds: float) -> dict[str, float]:
        """Return the median time of one run of the layer, for each of `replays`."""

        def run_synchronously(replay: Replay) -> None:
            replay()
            runtime.streamSynchronize(self._stream)

        calls = {name: partial(run_synchronously, replay) for name, replay in replays.items()}
        durations = time_interleaved(calls, create_schedule(seconds))
        return {name: 1e6 * median(durations[name]) / self._run_count for name in durations}

    def _launch_layer(self, tiling: Tiling, run_count: int = 1) -> None:
        for _ in range(run_count):
            self._layer.launch_layer_kernels(self._inputs, self._output, self._workspace, self._stream, tiling)

    def _upload_array(self, array: np.ndarray) -> int:
        memory = resources.upload_to_device(self._context, array, self._stream)
        self._exit_stack.callback(memory.free)
        return memory.pointer


@contextmanager
def open_layer_benchmark(layer: ReferenceLayer, run_count: int) -> Iterator[LayerBenchmark]:
    """Allocate the buffers of `layer` on GPU 0, and free them on exit."""
    context = resources.Context(0)
    with context.make_current(), ExitStack() as exit_stack:
        yield LayerBenchmark(layer, run_count, context, exit_stack)
