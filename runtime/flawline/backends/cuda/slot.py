"""The resources for one batch in flight: a stream, an execution context, buffers and a CUDA graph."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial

import numpy as np
from cupy.cuda import runtime

from flawline.backends.cuda.engine import Engine
from flawline.backends.cuda.preprocessing import build_window_layout, compute_frame_stats
from flawline.backends.cuda.resources import (
    Context,
    DeviceMemory,
    PinnedMemory,
    capture_cuda_graph,
    create_stream,
    download_to_host,
    upload_to_device,
)
from flawline.backends.cuda.staging import PinnedAllocator, StagingBuffer
from flawline.inference.backend import HeadOutputs, Job, Output
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import EMPTY_DETECTIONS, MAX_CANDIDATES, Decoder, Detections
from flawline_kernels.ops.decode import DecodeBuffers, DecodeKernels, DecodeShape
from flawline_kernels.ops.preprocess import PreprocessKernel
from flawline_kernels.ops.result_buffer import (
    IMAGE_STATE_BYTES,
    clear_result_header,
    get_result_buffer_size,
    read_result_header,
    view_detections,
)

_NAN_BYTE = 0xFF  # filling with it produces NaN in both FP16 and FP32
_LAYOUT_CACHE_SIZE = 1024  # one entry for each tile of a frame


class Slot:
    """Runs one batch of jobs at a time. `context` must be current for every call."""

    def __init__(
        self, context: Context, engine: Engine, manifest: Manifest, allocator: PinnedAllocator, is_integrated: bool
    ) -> None:
        self._context, self._engine, self._manifest = context, engine, manifest
        self._batch_size = engine.input_shape[0]
        self._image_bytes = math.prod(engine.input_shape[1:]) * engine.input_dtype.itemsize
        self._graph: int | None = None
        self._jobs: Sequence[Job] = ()  # keeps pinned and GPU arrays alive while the GPU reads them
        with ExitStack() as self._cleanup:
            self.stream = create_stream()
            self._cleanup.callback(context.release_resource, runtime.streamDestroy, self.stream)
            self._staging_buffer = StagingBuffer(context, allocator, self.stream, is_integrated)
            self._cleanup.callback(self._staging_buffer.close)
            self._prepare_kernels()
            self._executor = engine.create_executor()
            self._cleanup.callback(context.release_resource, self._executor.close)
            self._cleanup.callback(self.drain_stream)
            self.run_warmup()
            self._cleanup = self._cleanup.pop_all()

    def run_warmup(self) -> None:
        """Run one inference without a CUDA graph or a frame, and synchronize the stream."""
        self._enqueue_inference()
        runtime.streamSynchronize(self.stream)

    def build_cuda_graph(self) -> None:
        self._graph = capture_cuda_graph(self.stream, self._enqueue_inference)
        self._cleanup.callback(self._context.release_resource, runtime.graphExecDestroy, self._graph)

    def enqueue_jobs(self, jobs: Sequence[Job]) -> None:
        """Upload each frame once, and enqueue its windows in as many engine batches as they need."""
        self._jobs = jobs
        sources = self._staging_buffer.stage_frames(jobs)  # first, so that the upload overlaps the host work below
        window_count, enqueued_count = sum([len(job.windows) for job in jobs]), 0
        if window_count * self._result_bytes > len(self._result_buffer):
            self._allocate_result_buffer(window_count)
        for job, (pointer, strides) in zip(jobs, sources, strict=True):
            frame, compute_stats = job.frame, True
            for window in job.windows:
                batch_index, offset = enqueued_count % self._batch_size, enqueued_count * self._result_bytes
                clear_result_header(self._result_buffer, offset)
                self._preprocess_kernel(
                    pointer,
                    self._get_layout(frame.format, frame.size, strides, frame.pitch, window, compute_stats),
                    self._input_pointer + batch_index * self._image_bytes,
                    self._buffers.image_states + batch_index * IMAGE_STATE_BYTES,
                    self._result_memory.pointer + offset,
                    job.sequence,
                    self.stream,
                )
                enqueued_count, compute_stats = enqueued_count + 1, False
                if enqueued_count % self._batch_size == 0 or enqueued_count == window_count:
                    self._launch_inference()

    def wait_for_outputs(self) -> list[Output]:
        jobs = self._jobs
        try:
            runtime.streamSynchronize(self.stream)
        finally:
            self._jobs = ()
        self._finished_job_count = len(jobs)
        outputs, first_window_index = [], 0
        for job in jobs:
            outputs.append(self._read_output(job, first_window_index))
            first_window_index += len(job.windows)
        return outputs

    def download_logits(self) -> list[HeadOutputs]:
        pointers = self._buffers.box_logits, self._buffers.class_logits
        box_logits, class_logits = (
            download_to_host(pointer, (self._finished_job_count, *shape[1:]), self._engine.output_dtype, self.stream)
            for pointer, shape in zip(pointers, self._engine.output_shapes, strict=True)
        )
        return list(zip(box_logits, class_logits, strict=True))

    def drain_stream(self) -> None:
        """Wait for all enqueued work, even after a failure, so that the GPU no longer reads the caller's arrays."""
        self._context.release_resource(runtime.streamSynchronize, self.stream)
        self._jobs = ()

    def close(self) -> None:
        self.drain_stream()
        self._cleanup.close()

    def _prepare_kernels(self) -> None:
        engine, manifest, batch_size = self._engine, self._manifest, self._batch_size
        decoder = Decoder(manifest)
        max_detections = min(manifest.max_detections, MAX_CANDIDATES)
        anchor_count, class_count = len(decoder.anchors), len(manifest.classes)
        decode_shape = DecodeShape(
            batch_size, anchor_count, class_count, manifest.box_bins, max_detections, manifest.iou_threshold
        )
        itemsize = engine.output_dtype.itemsize
        box_bytes, self._class_bytes = (math.prod(shape) * itemsize for shape in engine.output_shapes)
        self._input_pointer = self._allocate_zeros(batch_size * self._image_bytes)
        self._buffers = DecodeBuffers(
            box_logits=self._allocate_zeros(box_bytes),
            class_logits=self._allocate_zeros(self._class_bytes),
            anchor_grid=self._register_memory(upload_to_device(self._context, decoder.anchors, self.stream)),
            thresholds=self._register_memory(upload_to_device(self._context, decoder.logit_thresholds, self.stream)),
            image_states=self._allocate_zeros(batch_size * IMAGE_STATE_BYTES),
            workspace=self._allocate_zeros(decode_shape.workspace_bytes),
        )
        self._preprocess_kernel = PreprocessKernel(engine.input_dtype, manifest.channels)
        self._get_layout = lru_cache(_LAYOUT_CACHE_SIZE)(partial(build_window_layout, manifest.full_scale))
        self._decode_kernels = DecodeKernels(engine.output_dtype, decode_shape)
        self._result_bytes = get_result_buffer_size(max_detections)
        self._allocate_result_buffer(batch_size)
        self._cleanup.callback(lambda: self._result_memory.free())

    def _register_memory(self, memory: DeviceMemory) -> int:
        """Free `memory` on `close`, and return its pointer."""
        self._cleanup.callback(memory.free)
        return memory.pointer

    def _allocate_zeros(self, size: int) -> int:
        pointer = self._register_memory(DeviceMemory(self._context, size))
        runtime.memsetAsync(pointer, 0, size, self.stream)
        return pointer

    def _allocate_result_buffer(self, window_count: int) -> None:
        self._result_memory = PinnedMemory(self._context, window_count * self._result_bytes)
        self._result_buffer = np.asarray(self._result_memory).data

    def _launch_inference(self) -> None:
        if self._graph is None:
            self._enqueue_inference()
        else:
            runtime.graphLaunch(self._graph, self.stream)

    def _enqueue_inference(self) -> None:
        buffers = self._buffers
        # If the network writes no output, the NaNs cause a fault instead of a repeat of the previous frame's result.
        runtime.memsetAsync(buffers.class_logits, _NAN_BYTE, self._class_bytes, self.stream)
        self._executor.enqueue(self.stream, self._input_pointer, buffers.box_logits, buffers.class_logits)
        self._decode_kernels(buffers, self.stream)

    def _read_output(self, job: Job, first_window_index: int) -> Output:
        sequence, is_finite, detections = job.sequence, True, []
        for window_index in range(first_window_index, first_window_index + len(job.windows)):
            offset = window_index * self._result_bytes
            header = read_result_header(self._result_buffer, offset)
            if window_index == first_window_index:
                stats = compute_frame_stats(header, job.frame)
            if header.sequence != job.sequence:
                sequence = header.sequence
            is_finite = is_finite and bool(header.is_finite)
            if header.detection_count or header.overflow:
                records = view_detections(self._result_buffer, offset, header.detection_count)
                fields = records["box"].copy(), records["score"].copy(), records["class_id"].copy()
                detections.append(Detections(*fields, bool(header.overflow)))
            else:
                detections.append(EMPTY_DETECTIONS)
        return Output(sequence, stats, detections, is_finite)
