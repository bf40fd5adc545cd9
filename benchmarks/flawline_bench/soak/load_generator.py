"""The soak test's simulated line: valid frames, invalid frames, bursts and injected failures."""

import contextlib
import itertools
import random
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flawline import RawFrame
from flawline.errors import BackendError, ModelError
from flawline.line import Part, Station
from flawline.result import Verdict
from flawline_bench.soak.instrumentation import BackendProbe
from flawline_bench.soak.verifier import VerdictVerifier

BURST_FRACTION = 0.4
TARGET_OVERLOAD = 7  # so that a sender on a shared core still reaches 5; the report has the actual factor
MAX_IN_FLIGHT = 2
FRAME_FAULT_RATE = 0.02
FRAME_FAULT_TYPES = ("missed_trigger", "frozen", "replayed", "black", "saturated", "torn", "wrong_type")
RING_BUFFER_SIZE = 10  # frames in the camera driver


class LoadGenerator:
    """Sends parts to the station, and registers their expected verdicts with the verifier."""

    def __init__(
        self,
        station: Station,
        model: str,
        probe: BackendProbe,
        verifier: VerdictVerifier,
        samples: list[tuple[np.ndarray, Verdict]],
        rng: random.Random,
    ) -> None:
        self.injection_counts: Counter[str] = Counter()
        self.overload_factors: list[float] = []
        self._station = station
        self._model = model
        self._probe = probe
        self._verifier = verifier
        self._samples = samples
        self._rng = rng
        self._frame_counter = itertools.count()
        self._ring_buffer: deque[np.ndarray] = deque(maxlen=RING_BUFFER_SIZE)
        self._in_flight: deque[Part] = deque()
        # The names are keys of the report's "injected".
        self._failure_injectors: list[tuple[str, Callable[[], None]]] = [
            ("lose_frame", self._lose_frame),
            ("delay_frame", self._delay_frame),
            ("stall", partial(self._inject_backend_fault, 1.2 * station.settings.deadline)),
            ("fail", partial(self._inject_backend_fault, 0, raise_error=True)),
            ("hang", partial(self._inject_backend_fault, 1.3 * station.settings.hang_timeout)),
            ("reload_badly", self._reload_invalid_bundle),
        ]

    def run_round(self, round_index: int, end_count: int) -> None:
        """Send parts until the total is `end_count`: a steady load with frame faults, a burst, a failure, a reload."""
        start_time, start_count = time.monotonic(), self._verifier.sent_count
        burst_count = int((end_count - start_count) * BURST_FRACTION)
        while self._verifier.sent_count < end_count - burst_count - 12:
            self._wait_for_verdicts(MAX_IN_FLIGHT - 1)
            if self._rng.random() < FRAME_FAULT_RATE:
                self._inject_frame_fault()
            else:
                self._send_valid_frame()
        self._wait_for_verdicts()
        self._send_burst(burst_count, (time.monotonic() - start_time) / (self._verifier.sent_count - start_count))
        failure_name, inject_failure = self._failure_injectors[round_index % len(self._failure_injectors)]
        self.injection_counts[failure_name] += 1
        inject_failure()
        for _ in range(MAX_IN_FLIGHT):  # these are in flight when the reload starts
            self._send_valid_frame()
        self._station.reload(self._model)
        self.injection_counts["reload"] += 1
        while self._verifier.sent_count < end_count:
            self._wait_for_verdicts(MAX_IN_FLIGHT - 1)
            self._send_valid_frame()
        self._wait_for_verdicts()

    def _register_part(self, expected: Verdict, in_burst: bool = False) -> int:
        part_id = (self._verifier.sent_count + 1) % 65536
        self._verifier.expect_verdict(part_id, Verdict.FAULT if self._station.failure else expected, in_burst)
        return part_id

    def _draw_sample(self) -> tuple[np.ndarray, Verdict]:
        frame, expected = self._rng.choice(self._samples)
        return self._add_sensor_noise(frame), expected

    def _add_sensor_noise(self, source: np.ndarray) -> np.ndarray:
        """Return a unique copy of `source`, with a counter XORed into the lowest bit of the first 32 values."""
        frame = source.copy()
        frame.flat[:32] ^= (next(self._frame_counter) >> np.arange(32) & 1).astype(frame.dtype)
        return frame

    def _send_valid_frame(self, in_burst: bool = False) -> None:
        frame, expected = self._draw_sample()
        self._ring_buffer.append(frame)
        buffer = frame.copy()
        self._in_flight.append(self._station.push(buffer, self._register_part(expected, in_burst)))
        buffer.fill(0)  # a camera reuses its buffer

    def _send_invalid_frame(self, frame: Any) -> None:
        self._in_flight.append(self._station.push(frame, self._register_part(Verdict.FAULT)))

    def _inject_frame_fault(self) -> None:
        fault_type = self._rng.choice(FRAME_FAULT_TYPES)
        self.injection_counts[fault_type] += 1
        frame = self._draw_sample()[0]
        height, width = frame.shape[:2]
        if fault_type == "missed_trigger":
            self._send_valid_frame()  # the station cannot detect a gap before its first part
            self._register_part(Verdict.FAULT)
            self._send_valid_frame()
        elif fault_type in ("frozen", "replayed"):
            self._send_valid_frame()
            self._send_invalid_frame(self._ring_buffer[-1 if fault_type == "frozen" else 0])
        elif fault_type == "torn":
            self._send_invalid_frame(RawFrame(frame.tobytes()[: width * height // 2], width, height, "Mono8"))
        elif fault_type == "wrong_type":
            self._send_invalid_frame(frame.astype(np.int32))
        else:
            pixel_value = 0 if fault_type == "black" else self._station.model.manifest.full_scale
            self._send_invalid_frame(self._add_sensor_noise(np.full_like(frame, pixel_value)))

    def _send_burst(self, part_count: int, steady_period: float) -> None:
        start_time = time.monotonic()
        for index in range(part_count):
            if (delay := start_time + index * steady_period / TARGET_OVERLOAD - time.monotonic()) > 0:
                time.sleep(delay)
            self._send_valid_frame(in_burst=True)
        self.overload_factors.append(part_count * steady_period / (time.monotonic() - start_time))
        self._wait_for_verdicts()

    def _wait_for_verdicts(self, max_in_flight: int = 0) -> None:
        while len(self._in_flight) > max_in_flight:
            self._in_flight.popleft().wait(60)

    def _lose_frame(self) -> None:
        self._station.trigger(self._register_part(Verdict.FAULT)).wait(60)

    def _delay_frame(self) -> None:
        part = self._station.trigger(self._register_part(Verdict.FAULT))
        part.wait(60)
        self._station.push(self._draw_sample()[0], part.id)

    def _inject_backend_fault(self, delay_seconds: float, raise_error: bool = False) -> None:
        def trigger_fault() -> None:
            time.sleep(delay_seconds)
            if raise_error:
                raise BackendError("error injected by the soak test")

        frame = self._draw_sample()[0]
        self._probe.injected_fault = frame, trigger_fault
        self._station.push(frame, self._register_part(Verdict.FAULT), copy=False).wait(60)
        time.sleep(delay_seconds)

    def _reload_invalid_bundle(self) -> None:
        with tempfile.TemporaryDirectory() as empty_directory, contextlib.suppress(ModelError):
            self._station.reload(empty_directory)
