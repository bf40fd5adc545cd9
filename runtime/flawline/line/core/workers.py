"""The bounded frame queue, and the worker threads that call the detector."""

import threading
import time
from collections import deque
from typing import Any

from flawline.detector import Detector
from flawline.errors import FrameError
from flawline.imaging.windows import Fit
from flawline.line.core.dispatcher import VerdictDispatcher
from flawline.line.core.model_checks import describe_undersized_frame
from flawline.line.core.part import Cause, ModelInfo, Outcome, Part
from flawline.result import Result, Verdict

CLOSE_POLL_SECONDS = 0.005


class DetectorWorkerPool:
    """Owns one detector. Only its worker threads, one per slot, call it, so a hung backend blocks no other thread."""

    def __init__(
        self, detector: Detector, model: ModelInfo, dispatcher: VerdictDispatcher, queue_size: int, fit: Fit | None
    ) -> None:
        self.model = model
        self.failure: str | None = None
        self._detector = detector
        self._dispatcher = dispatcher
        self._queue_size = queue_size
        self._fit = fit
        self._queue: deque[tuple[Part, Any]] = deque()
        self._start_times: dict[Part, float] = {}  # of the parts in the detector, oldest first
        self._mean_duration = 0.0  # an exponential moving average, in seconds
        self._is_closing = False
        self._condition = threading.Condition()
        self._exit_barrier = threading.Barrier(detector.depth, detector.close)
        self._threads = [
            threading.Thread(target=self._run_loop, name="flawline-worker", daemon=True) for _ in range(detector.depth)
        ]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._queue)

    def enqueue_frame(self, part: Part, frame: Any) -> None:
        with self._condition:
            if self.failure:
                self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.BACKEND, self.failure))
                return
            if len(self._queue) == self._queue_size:
                self._drop_part(self._queue.popleft()[0])  # the oldest part is closest to its deadline
            self._queue.append((part, frame))
            self._condition.notify()

    def check_progress(self, timeout: float) -> None:
        with self._condition:
            if self._start_times and time.monotonic() - next(iter(self._start_times.values())) > timeout:
                self._set_failure(
                    f"the backend hung: {self.model.backend} returned no result in {timeout:g} s (hang_timeout_ms)"
                )

    def close(self, timeout: float) -> None:
        """Finish the queued and running frames. A hung detector is closed only if its call returns."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        while (self._queue or self._start_times) and not self.failure:
            time.sleep(CLOSE_POLL_SECONDS)
            self.check_progress(timeout)
        if not self._start_times:
            for thread in self._threads:
                thread.join(timeout)

    def _run_loop(self) -> None:
        while job := self._dequeue_frame():
            self._inspect_frame(*job)
            del job  # releases the frame before blocking on the next one
        self._exit_barrier.wait()

    def _dequeue_frame(self) -> tuple[Part, Any] | None:
        with self._condition:
            while self._condition.wait_for(lambda: self._queue or self._is_closing) and self._queue:
                part, frame = self._queue.popleft()
                now = time.monotonic()
                # Under overload, processing a frame that will miss its deadline would make the next ones late too.
                if self._queue and now + self._mean_duration > part.due_time:
                    self._drop_part(part)
                if not part.outcome:
                    self._start_times[part] = now
                    return part, frame
            return None

    def _inspect_frame(self, part: Part, frame: Any) -> None:
        try:
            result = self._detector(frame)
            if result.verdict == Verdict.PASS and not self._fit:
                size_error = describe_undersized_frame(frame, self.model.manifest)
                result = result if size_error is None else Result.create_fault(size_error, result.stats)
            failure = self._detector.failure if result.verdict == Verdict.FAULT else None
        except FrameError as error:
            result, failure = Result.create_fault(str(error)), None
        except Exception as error:
            failure = self._detector.failure or f"the backend failed: {str(error) or type(error).__name__}"
            result = Result.create_fault(failure)
        cause = Cause.BACKEND if failure else Cause.OVERFLOW if result.overflow else Cause.BAD_FRAME
        with self._condition:
            self._mean_duration += (time.monotonic() - self._start_times.pop(part) - self._mean_duration) / 4
            if failure:
                self._set_failure(failure)
        outcome = Outcome(result, cause if result.verdict == Verdict.FAULT else None, self.model)
        self._dispatcher.set_outcome(part, outcome)

    def _drop_part(self, part: Part) -> None:
        reason = "dropped: the frame rate exceeds the detector's throughput"
        self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.DROPPED, reason))

    def _set_failure(self, reason: str) -> None:
        self.failure = self.failure or reason
        for part in [*self._start_times, *(part for part, _ in self._queue)]:
            self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.BACKEND, self.failure))
        self._queue.clear()
