"""The interface of everything that is timed from frame to result, and its implementations for flawline."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from flawline import Detector
from flawline.backends.cpu.backend import CpuBackend
from flawline.errors import FrameError, ParityError
from flawline.imaging.windows import Fit
from flawline.inference.backend import Backend, ComputePrecision, Output
from flawline.inference.parity import TOLERANCES
from flawline.manifest import Manifest
from flawline.result import Result, Verdict


class Runner(ABC):
    backend: str

    @abstractmethod
    def __call__(self, frame: np.ndarray) -> int:
        """Process `frame` synchronously, and return the number of boxes."""

    def stream_frames(self, frames: Sequence[np.ndarray]) -> None:
        """Process `frames` at the runner's maximum throughput."""
        for frame in frames:
            self(frame)

    def get_stage_seconds(self) -> tuple[float, ...]:
        """Return the last call's seconds before the network and in the network, or () if they are not measured."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release resources that would otherwise last until the process exits."""


def check_logits(actual: np.ndarray, expected: np.ndarray, precision: ComputePrecision) -> float:
    """Check parity for a runner that is not a `Backend`. Return the maximum per-frame RMS error."""
    error = float(np.sqrt(np.square(np.subtract(actual, expected, dtype=np.float32)).mean((1, 2))).max())
    if not error <= (tolerance := TOLERANCES[precision].logit):
        raise ParityError(f"logit error {error:.3g} exceeds the {precision} tolerance of {tolerance}")
    return error


class DetectorRunner(Runner):
    """Owns `detector`. The caller runs the parity check."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self.backend = detector, detector.backend

    def __call__(self, frame: np.ndarray) -> int:
        return len(_require_no_fault(self._detector(frame)).boxes)

    def stream_frames(self, frames: Sequence[np.ndarray]) -> None:
        for result in self._detector.stream(frames):
            _require_no_fault(result)

    def close(self) -> None:
        self._detector.close()


class ProfiledRunner(DetectorRunner):
    """A detector over `backend` that also times its stages."""

    def __init__(self, backend: Backend, manifest: Manifest, fit: Fit | None = None) -> None:
        self._timer = _StageTimer()
        timed_backend: Any = backend
        if isinstance(backend, CpuBackend):
            for network in backend._slot_requests:  # the runtime has no timers on its hot path
                network.trunk = _TimedRequest(network.trunk, self._timer)
                for branch in network.branches:
                    branch.full_map_request = _TimedRequest(branch.full_map_request, self._timer)
                    branch.patch_request = branch.patch_request and _TimedRequest(branch.patch_request, self._timer)
        else:
            timed_backend = _TimedBackend(backend, self._timer)
        super().__init__(Detector.from_backend(timed_backend, manifest, fit=fit))

    def __call__(self, frame: np.ndarray) -> int:
        self._timer.reset_times()
        return super().__call__(frame)

    def get_stage_seconds(self) -> tuple[float, float]:
        return self._timer.preprocess_seconds, self._timer.network_seconds


def _require_no_fault(result: Result) -> Result:
    """A fault returns faster than an inspection, so it would bias the timing."""
    if result.verdict is Verdict.FAULT:
        raise FrameError(f"cannot time a frame whose verdict is fault: {result.reason}")
    return result


class _StageTimer:
    start_time = preprocess_seconds = network_seconds = 0.0

    def reset_times(self) -> None:
        self.start_time, self.preprocess_seconds, self.network_seconds = time.perf_counter(), 0, 0

    def record_launch(self) -> None:
        self.preprocess_seconds = self.preprocess_seconds or time.perf_counter() - self.start_time


class _TimedProxy:
    def __init__(self, delegate: Any, timer: _StageTimer) -> None:
        self._delegate, self._timer = delegate, timer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._delegate, name)


class _TimedRequest(_TimedProxy):
    """Uses OpenVINO's reported latency as the network time, so thread wake-up counts as flawline's overhead."""

    def start_async(self) -> None:
        self._timer.record_launch()
        self._delegate.start_async()

    def wait(self) -> None:
        self._delegate.wait()
        self._timer.network_seconds += self._delegate.latency / 1e3

    def infer(self, **options: Any) -> None:
        self._delegate.infer(**options)
        self._timer.network_seconds += self._delegate.latency / 1e3


class _TimedBackend(_TimedProxy):
    """On a GPU, one synchronization covers preprocessing, the network and NMS."""

    def finish_jobs(self, slot: int) -> Sequence[Output]:
        self._timer.record_launch()
        start_time = time.perf_counter()
        outputs = self._delegate.finish_jobs(slot)
        self._timer.network_seconds += time.perf_counter() - start_time
        return outputs
