"""Timing and fault injection around a real backend, for the station benchmarks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flawline import Detector
from flawline.backends.factory import open_backend
from flawline.imaging.windows import Fit
from flawline.inference.backend import Backend, Job, Output
from flawline.loading import ModelSource, open_model


class BackendProbe:
    """State shared with the backends of the detectors that `load_detector` creates."""

    def __init__(self) -> None:
        self.backend_seconds = 0.0  # of the last frame
        # Bound to one frame, because a previous frame may still be in the backend after its part timed out.
        self.injected_fault: tuple[np.ndarray, Callable[[], object]] | None = None

    def load_detector(
        self, model: ModelSource, device: str = "auto", fit: Fit | None = None, threads: int | None = None, **_: object
    ) -> Detector:
        bundle = open_model(model)
        backend: Any = _InstrumentedBackend(open_backend(bundle, device, threads), self)
        return Detector.from_backend(backend, bundle.manifest, fit=fit, checksum=bundle.checksum)


class _InstrumentedBackend:
    def __init__(self, backend: Backend, probe: BackendProbe) -> None:
        self._backend = backend
        self._probe = probe
        self._in_flight: dict[int, tuple[float, object]] = {}  # start time and frame data, by slot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def start_jobs(self, slot: int, jobs: Sequence[Job]) -> None:
        self._in_flight[slot] = time.perf_counter(), jobs[0].frame.data
        self._backend.start_jobs(slot, jobs)

    def finish_jobs(self, slot: int) -> Sequence[Output]:
        outputs = self._backend.finish_jobs(slot)
        start_time, frame = self._in_flight.pop(slot)
        self._probe.backend_seconds = time.perf_counter() - start_time
        if (fault := self._probe.injected_fault) and fault[0] is frame:
            fault[1]()
        return outputs


def compute_percentiles_ms(seconds: Any) -> dict[str, float]:
    values = np.percentile(seconds, [50, 99, 100]) * 1000
    return dict(zip(("p50", "p99", "max"), values.round(3).tolist(), strict=True))
