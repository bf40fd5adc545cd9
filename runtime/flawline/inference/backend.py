"""The interface between the detector and a CPU or GPU backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from flawline.imaging.frame_stats import FrameStats
from flawline.imaging.frames import Frame
from flawline.imaging.windows import Window
from flawline.tasks.detection.decode import Detections

ComputePrecision = Literal["fp32", "fp16", "bf16", "int8"]
HeadOutputs = tuple[np.ndarray, np.ndarray]  # box_logits (anchors, 4 * bins) and class_logits (anchors, classes)


@dataclass(slots=True)
class Job:
    sequence: int  # from 1 to 2**31 - 1
    frame: Frame
    windows: Sequence[Window]  # the full frame, or any number of tiles


@dataclass(slots=True)
class Output:
    """A backend's output for one job. It owns its arrays."""

    sequence: int  # read back with the detections; a mismatch with `Job.sequence` is a backend failure
    stats: FrameStats
    detections: Sequence[Detections]  # for each window, in input pixels
    finite: bool  # no class logit and no candidate's box was NaN or infinite


class Backend(Protocol):
    """Runs jobs in `depth` slots.

    The caller owns a slot from `start_jobs` until `finish_jobs` returns or either raises. The two may be called on
    different threads, and different slots are used concurrently. A failure raises `BackendError`, after which the
    detector accepts no more frames.
    """

    name: str  # shown as `Detector.backend`
    precision: ComputePrecision  # selects the parity check's tolerance
    depth: int
    max_batch_size: int  # the maximum number of jobs in one `start_jobs`

    def start_jobs(self, slot: int, jobs: Sequence[Job]) -> None:
        """Start `jobs`. Host frames are consumed on return; `lend` and GPU arrays are read until `finish_jobs`."""

    def finish_jobs(self, slot: int) -> Sequence[Output]:
        """Wait for the jobs in `slot`, and return one output for each."""

    def copy_head_outputs(self, slot: int) -> Sequence[HeadOutputs]:
        """Copy each job's raw head outputs, for the parity check. Call after `finish_jobs` of 1-window jobs."""

    def wrap_gpu_array(self, array: Any) -> Any:
        """Wrap a caller's GPU array as `Frame.data`, with `shape` and a NumPy `dtype`; or raise `FrameError`."""

    def allocate_host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Allocate the type of host memory that this backend reads fastest. It is valid for the array's lifetime."""

    def close(self) -> None: ...
