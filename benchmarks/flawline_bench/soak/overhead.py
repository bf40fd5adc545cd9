"""The latency that the station adds to the detector."""

import tempfile
import time
from typing import Any

import cv2
import numpy as np

from flawline.errors import FlawlineError
from flawline.line import Station
from flawline.line.config import MetricsSettings
from flawline.loading import open_model
from flawline_bench.soak.instrumentation import BackendProbe, compute_percentiles_ms
from flawline_bench.suites.latency import PAUSE_SECONDS

LARGE_FRAME_SIZE = (2448, 2048)


def measure_overhead(model: str, part_count: int, parts_per_pause: int, device: str) -> dict[str, Any]:
    from flawline.line.monitoring.metrics import MetricsServer

    probe = BackendProbe()
    detector = probe.load_detector(model, device, fit="resize")
    golden_frames = open_model(model).golden().frames
    large_frames = [cv2.resize(frame, LARGE_FRAME_SIZE) for frame in golden_frames]
    verdict_time = 0.0

    def record_time(_: object) -> None:
        nonlocal verdict_time
        verdict_time = time.perf_counter()

    def time_parts(frames: list[np.ndarray], count: int, pause: float = 0, copy: bool = True) -> dict[str, Any]:
        """Alternate the detector and the station. Subtracting each part's backend time also removes its variance."""
        seconds = np.empty((count, 2, 2))  # axes: part; detector or station; total or backend
        station.push(frames[-1]).wait()
        for index in range(count):
            frame = frames[index % len(frames)]
            start_time = time.perf_counter()
            expected = detector(frame)
            seconds[index, 0] = time.perf_counter() - start_time, probe.backend_seconds
            time.sleep(pause)
            start_time = time.perf_counter()
            actual = station.push(frame, copy=copy).wait()
            seconds[index, 1] = verdict_time - start_time, probe.backend_seconds
            if actual.verdict != expected.verdict:
                raise FlawlineError(
                    f"station verdict is {actual.verdict} ({actual.reason}); expected {expected.verdict}"
                )
        overhead = seconds[..., 0] - seconds[..., 1]
        return {
            "parts": count,
            "detector_ms": compute_percentiles_ms(seconds[:, 0, 0]),
            "station_ms": compute_percentiles_ms(seconds[:, 1, 0]),
            "added_ms": compute_percentiles_ms(overhead[:, 1] - np.median(overhead[:, 0])),
        }

    pauses = PAUSE_SECONDS if parts_per_pause else ()
    with (
        tempfile.TemporaryDirectory() as directory,
        Station(
            model,
            record_time,
            load=lambda *_, **__: detector,
            records={"folder": directory},
            deadline_ms=30_000,
            repeat_window=1,  # the frames repeat; a longer window costs no more
        ) as station,
        MetricsServer(station, MetricsSettings(port=0)),
    ):
        return {
            "model": model,
            "backend": detector.backend,
            "golden_frames": time_parts(golden_frames, part_count),
            **{f"after_{pause:g}_s": time_parts(golden_frames, parts_per_pause, pause) for pause in pauses},
            "5_megapixels": time_parts(large_frames, max(2, part_count // 5)),
            "5_megapixels_no_copy": time_parts(large_frames, max(2, part_count // 5), copy=False),
        }
