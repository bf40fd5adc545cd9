"""The CPU backend: one set of OpenVINO infer requests per slot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from flawline.backends.cpu.infer_requests import FrameRequests
from flawline.errors import BackendError, FrameError
from flawline.imaging.frame_stats import FrameStats, measure_frame
from flawline.imaging.frames import convert_bit_depth, convert_channels
from flawline.imaging.windows import Window
from flawline.inference.backend import ComputePrecision, HeadOutputs, Job, Output
from flawline.manifest import Manifest
from flawline.tasks.detection.decode import EMPTY_DETECTIONS, Decoder, Detections


@dataclass
class _PendingJob:
    job: Job
    stats: FrameStats
    pixels: np.ndarray  # a copy if the job has several tiles; otherwise it is not read again


class CpuBackend:
    max_batch_size = 1

    def __init__(self, models: Sequence[Any], manifest: Manifest, precision: ComputePrecision, depth: int) -> None:
        self.name = f"cpu (OpenVINO, {precision})"
        self.precision = precision
        self.depth = depth
        self._manifest = manifest
        self._decoder = Decoder(manifest)
        self._slot_requests = [FrameRequests(models, manifest) for _ in range(depth)]
        self._pending_jobs: dict[int, _PendingJob] = {}

    def start_jobs(self, slot: int, jobs: Sequence[Job]) -> None:
        (job,) = jobs
        pixels, pixel_format = job.frame.decode_pixels(), job.frame.format
        if self._manifest.channels == 1:
            pixels = convert_channels(pixels, 1)
        model_pixels = convert_bit_depth(pixels, pixel_format.bits, self._manifest.bit_depth)
        try:
            self._start_inference(self._slot_requests[slot], model_pixels, job.windows[0])
        except RuntimeError as error:
            raise BackendError(" ".join(str(error).split())) from error
        stats = measure_frame(pixels, pixel_format.full_scale)  # overlaps with the inference
        self._pending_jobs[slot] = _PendingJob(
            job, stats, model_pixels.copy() if len(job.windows) > 1 else model_pixels
        )

    def finish_jobs(self, slot: int) -> Sequence[Output]:
        pending, requests = self._pending_jobs.pop(slot), self._slot_requests[slot]
        detections: list[Detections] = []
        all_finite = True
        try:
            for window in pending.job.windows:
                if detections:
                    self._start_inference(requests, pending.pixels, window)
                requests.trunk.wait()
                window_detections, is_finite = self._decode_detections(requests)
                detections.append(window_detections)
                all_finite &= is_finite
        except RuntimeError as error:
            raise BackendError(" ".join(str(error).split())) from error
        return [Output(pending.job.sequence, pending.stats, detections, all_finite)]

    def copy_head_outputs(self, slot: int) -> Sequence[HeadOutputs]:
        requests = self._slot_requests[slot]
        return [(requests[np.arange(len(requests.class_logits))], requests.class_logits.copy())]

    def wrap_gpu_array(self, array: Any) -> Any:
        raise FrameError("the frame is on a GPU, but this detector runs on the CPU", hint="copy it to the host")

    def allocate_host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.zeros(shape, dtype)

    def close(self) -> None:
        self._slot_requests.clear()

    def _decode_detections(self, requests: FrameRequests) -> tuple[Detections, bool]:
        """Return the detections and whether all values are finite. Most frames need only `min` and `max`."""
        min_logit, max_logit = float(requests.class_logits.min()), float(requests.class_logits.max())
        is_finite = math.isfinite(min_logit + max_logit)
        if not is_finite or max_logit < self._decoder.min_logit_threshold:
            return EMPTY_DETECTIONS, is_finite
        with np.errstate(all="ignore"):
            detections = self._decoder(requests, requests.class_logits)
            return detections, math.isfinite(detections.boxes.sum())

    def _start_inference(self, requests: FrameRequests, pixels: np.ndarray, window: Window) -> None:
        pixels, full_scale = window.crop_pixels(pixels), self._manifest.full_scale
        if self._manifest.channels == 1:
            window.letterbox.resize_and_pad(pixels, full_scale, requests.pixels)
        else:
            conversion_code = cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB
            cv2.cvtColor(window.letterbox.resize_and_pad(pixels, full_scale), conversion_code, requests.pixels)
        requests.trunk.start_async()
