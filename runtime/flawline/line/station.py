"""The station that a line-side program embeds.

A verdict flows one way: workers -> dispatcher -> sink -> listeners. The lock order is intake, workers, dispatcher.
"""

import atexit
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from flawline.common.config import check_settings
from flawline.detector import Detector
from flawline.errors import ConfigError, FrameError
from flawline.line.core.dispatcher import MISSED_TRIGGER_REASON, VerdictDispatcher, VerdictSink
from flawline.line.core.duplicates import RecentFrames, convert_to_host_frame, hash_frame
from flawline.line.core.id_sequence import IdSequence
from flawline.line.core.part import Cause, Inspection, ModelInfo, Outcome, Part, StationError
from flawline.line.core.workers import DetectorWorkerPool
from flawline.line.listeners import Listener, ListenerGroup
from flawline.line.model_loader import load_detector
from flawline.line.monitoring.alarms import Alarm, Alarms
from flawline.line.monitoring.drift import DriftMonitor
from flawline.line.settings import StationSettings
from flawline.line.storage.recorder import Recorder
from flawline.line.watchdog import Watchdog


class Station:
    """Delivers exactly one verdict per triggered part, in trigger order, by its deadline.

    Every method is thread-safe. The model is loaded, checked and warmed up when the constructor returns.

    Args:
        model: A bundle directory, a model file, or the name of a bundled model.
        on_verdict: Called with each part's `Inspection`, on the dispatcher thread. It must return quickly: a part
            that it delays past the deadline becomes a fault.
        load: A factory that replaces `Detector`, and is called with the same arguments.
        sink: Receives each outcome before `on_verdict` and the records do, and may replace it with a fault. The
            Modbus link requires an `Outbox`.
        **settings: The top-level keys and the `records` table of the line's config file, such as `deadline_ms`.

    Attributes:
        alarms: The active alarms; see `alarms.messages()`.

    Raises:
        ConfigError: A setting is invalid, or the records directory is unusable.
        ModelError: The model can't be loaded, fails the parity check, or finds no defect in its golden frames.
        BackendError: The device or the inference library failed.
    """

    def __init__(
        self,
        model: str | Path,
        on_verdict: Callable[[Inspection], object] | None = None,
        *,
        load: Callable[..., Detector] = Detector,
        sink: VerdictSink | None = None,
        **settings: Any,
    ) -> None:
        self.settings = check_settings(StationSettings, settings, "Station")
        self.alarms = Alarms()
        self.drift = DriftMonitor()
        self.sink = sink
        self._create_detector = load
        self._recent_frames = RecentFrames(self.settings.repeat_window)
        self._stop_time: float | None = None
        self._intake_lock = threading.Lock()
        self._reload_lock = threading.Lock()
        self._close_lock = threading.Lock()
        self._is_closed = False

        records = self.settings.records
        self._recorder = Recorder(records, self.alarms) if records else None
        try:
            detector, model_info = load_detector(model, self.settings, load)
        except BaseException:
            if self._recorder:
                self._recorder.close()
            raise
        self._listeners = ListenerGroup(self.alarms)
        if on_verdict:
            self.add_listener(lambda _, inspection: on_verdict(inspection))
        if self._recorder:
            self.add_listener(self._recorder.record_part)
        self.add_listener(self.drift.add_frame_stats)
        self._dispatcher = VerdictDispatcher(
            self.settings.deadline,
            IdSequence(self.settings.first_id, self.settings.last_id),
            stored_verdicts=frozenset(records.images if records else ()),
            get_model=lambda: self.model,
            sink=sink,
            publish_verdict=self._listeners.publish_verdict,
        )
        self._workers = self._start_workers(detector, model_info, self.settings)
        self._watchdog = Watchdog(
            self.settings.hang_timeout,
            lambda: self._workers,
            self._dispatcher,
            self._listeners,
            self.drift,
            self._recorder,
            self.alarms,
        )
        atexit.register(self.close)  # otherwise, exiting without `close` would lose the last verdicts and records

    @property
    def model(self) -> ModelInfo:
        """The metadata of the current model."""
        return self._workers.model

    @property
    def failure(self) -> str:
        """Why the station can't inspect parts; empty if it can. A reload clears only a backend failure."""
        return self._workers.failure or self._listeners.failure or ""

    @property
    def ready(self) -> bool:
        """Whether a part that is triggered now can be inspected."""
        return not (self._stop_time or self.failure or Alarm.SOURCE in self.alarms)

    @property
    def open_part_count(self) -> int:
        """The number of triggered parts whose verdict has not been delivered."""
        return len(self._dispatcher)

    @property
    def queued_frame_count(self) -> int:
        """The number of frames that are waiting for the detector."""
        return len(self._workers)

    def trigger(self, part_id: int | None = None, *, trigger_time: float | None = None) -> Part:
        """Start a part's deadline before its frame exists.

        Args:
            part_id: The line's id for the part. None selects the next id in the sequence.
            trigger_time: When the part was triggered, in `time.monotonic()` seconds. None or a future time means now.

        Returns:
            The part, to pass to `push` or `fault`.

        Raises:
            ConfigError: `part_id` is not an integer from `first_id` to `last_id`.
            StationError: The station is closed, or `on_verdict` has hung.
        """
        part = self._dispatcher.trigger_part(part_id, trigger_time)
        self._fault_if_stopping(part)
        return part

    def push(
        self,
        frame: Any,
        part: Part | int | None = None,
        *,
        source: object = "",
        trigger_time: float | None = None,
        copy: bool = True,
    ) -> Part:
        """Submit a part's frame, and trigger the part if it has not been triggered. Doesn't wait for the verdict.

        Args:
            frame: A host array of shape (height, width) or (height, width, channels), or a `RawFrame`. An invalid
                frame makes the part a fault, and raises nothing.
            part: The result of `trigger`, or a part id. None selects the next id in the sequence.
            source: A label for the records, such as a file name. It is converted with `str`.
            trigger_time: As in `trigger`. Ignored if the part has already been triggered.
            copy: If True, the frame's buffer may be reused after this call. If False, it must never be written again.

        Returns:
            The part. `Part.wait` returns its verdict.

        Raises:
            ConfigError: The part id is invalid, or the part already has a frame.
            StationError: The part is new, and the station is closed or `on_verdict` has hung.
        """
        part = self._dispatcher.claim_part(part, trigger_time, str(source))
        self._fault_if_stopping(part)
        try:
            frame = convert_to_host_frame(frame, copy)
        except FrameError as error:
            self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.BAD_FRAME, str(error)))
            return part
        frame_hash = hash_frame(frame)
        with self._intake_lock:
            original_id = self._recent_frames.register_frame_hash(frame_hash, part.id)
            if not self._dispatcher.attach_frame(part, frame):
                return part
            if original_id is None:
                self._workers.enqueue_frame(part, frame)
            else:
                reason = f"the frame is frozen: it is identical to the frame of part {original_id}"
                self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.FROZEN, reason))
        return part

    def fault(
        self, reason: object, part: Part | int | None = None, *, cause: Cause = Cause.NO_FRAME, source: object = ""
    ) -> Part:
        """Report that a part's frame is lost or invalid. Call this instead of `push`.

        Args:
            reason: The value for `Inspection.reason`. It is converted with `str`.
            part: As in `push`.
            cause: A `Cause`, or its string value.
            source: As in `push`.

        Returns:
            The part.

        Raises:
            ConfigError: `cause` or the part id is invalid, or the part already has a frame.
            StationError: As in `push`.
        """
        outcome = _create_validated_fault(cause, reason)
        part = self._dispatcher.claim_part(part, None, str(source))
        self._dispatcher.set_outcome(part, outcome)
        return part

    def reload(self, model: str | Path, **settings: Any) -> None:
        """Load and check another model, then switch to it between two parts.

        If loading fails, the previous model remains active, the `reload` alarm is set, and the error is raised.

        Args:
            model: As in the constructor.
            **settings: New values for `device`, `fit`, `rules`, `golden` or `threads`.

        Raises:
            StationError: The station is stopping or closed.
            FlawlineError: Any error that the constructor raises for `model` or `settings`.
        """
        with self._reload_lock:
            if self._stop_time:
                raise StationError("cannot load a model while the station is stopping")
            try:
                new_settings = self.settings.replace_detector_settings(settings)
                detector, model_info = load_detector(model, new_settings, self._create_detector)
                new_workers = self._start_workers(detector, model_info, new_settings)
            except Exception as error:
                self.alarms.set_alarm(Alarm.RELOAD, f"the previous model remains active: {error}")
                raise
            with self._intake_lock:
                if self._is_closed:
                    unused_workers = new_workers
                else:
                    unused_workers, self._workers, self.settings = self._workers, new_workers, new_settings
            self.alarms.clear_alarm(Alarm.RELOAD)
            unused_workers.close(self.settings.hang_timeout)

    def add_listener(self, listener: Listener) -> None:
        """Call `listener(part, inspection)` for each verdict, after `on_verdict`. It must not block."""
        self._listeners.add_listener(listener)

    def fault_undecided_parts(self, cause: Cause, reason: str) -> None:
        """Fault every open part that has no outcome yet."""
        self._dispatcher.fault_undecided_parts(_create_validated_fault(cause, reason))

    def resume_sequence(self, part_id: int | None, reason: str = MISSED_TRIGGER_REASON) -> int:
        """Set the line's latest part id after an interruption. With None, any id may come next.

        Skipped ids become faults with `reason`. Returns the `serial` of the next part.
        """
        return self._dispatcher.resume_sequence(part_id, str(reason))

    def drain_parts(self) -> None:
        """Clear `ready`, and wait for the verdicts of the open parts. Parts that are triggered later are faults."""
        self._stop_time = self._stop_time or time.monotonic()
        self._dispatcher.wait_for_open_parts(self._get_shutdown_timeout())

    def close(self) -> None:
        """Finish the open parts and write their records. Afterwards, `trigger` and `push` raise `StationError`."""
        self.drain_parts()
        if self._dispatcher.is_dispatcher_thread():  # this thread must return to deliver the remaining verdicts
            threading.Thread(target=self.close, name="flawline-closing", daemon=True).start()
            return
        with self._close_lock:
            if self._is_closed:
                return
            self._dispatcher.stop_intake("the station is closed")
            self._dispatcher.join_thread(self._get_shutdown_timeout())
            with self._intake_lock:
                self._is_closed = True
            self._watchdog.close()
            self._workers.close(self.settings.hang_timeout)
            if self._recorder:
                self._recorder.close()
            self.alarms.log_changes()
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_shutdown_timeout(self) -> float:
        return 0 if self._listeners.failure else self.settings.deadline + self.settings.hang_timeout

    def _start_workers(
        self, detector: Detector, model_info: ModelInfo, settings: StationSettings
    ) -> DetectorWorkerPool:
        return DetectorWorkerPool(detector, model_info, self._dispatcher, settings.queue_size, settings.fit)

    def _fault_if_stopping(self, part: Part) -> None:
        if self._stop_time and part.trigger_time >= self._stop_time:
            self._dispatcher.set_outcome(part, Outcome.from_fault(Cause.STOPPING, "the station is stopping"))


def _create_validated_fault(cause: Cause, reason: object) -> Outcome:
    """Validate the caller's values, because a row that SQLite can't store would block every later record."""
    if cause not in list(Cause):
        raise ConfigError(f"cause must be one of {', '.join(Cause)}, got {cause!r}")
    return Outcome.from_fault(Cause(cause), str(reason))
