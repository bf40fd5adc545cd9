"""Delivers one verdict per part, in trigger order, by the deadline."""

import operator
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol

from flawline.errors import ConfigError
from flawline.line.core.id_sequence import MAX_ID_GAP, IdSequence
from flawline.line.core.part import Cause, Inspection, ModelInfo, Outcome, Part, StationError
from flawline.result import Verdict

MAX_OPEN_PARTS = 10_000
MAX_MARGIN_SECONDS = 0.010  # a part times out this long before its deadline, so that the fault meets the deadline too
MISSED_TRIGGER_REASON = "the trigger was missed"


class VerdictSink(Protocol):
    """The consumer that acts on the verdicts, such as a PLC."""

    def submit_outcome(self, part: Part, outcome: Outcome) -> Outcome:
        """Return the final outcome, for the listeners. May block for a bounded time, and must not raise."""


class VerdictDispatcher:
    """Passes each part's outcome to `sink`, then to `publish_verdict`. The only class that writes to a `Part`.

    One thread delivers every verdict and checks the clock first, which rules out a duplicate verdict or a late pass.
    All parts have the same `deadline` (seconds), so waiting for one part doesn't make the next one late.
    """

    def __init__(
        self,
        deadline: float,
        sequence: IdSequence,
        *,
        stored_verdicts: frozenset[Verdict],
        get_model: Callable[[], ModelInfo],
        sink: VerdictSink | None,
        publish_verdict: Callable[[Part, Inspection], None],
    ) -> None:
        self._deadline = deadline
        self._timeout = deadline - min(MAX_MARGIN_SECONDS, deadline / 10)
        self._sequence = sequence
        self._stored_verdicts = stored_verdicts
        self._get_model = get_model
        self._sink = sink
        self._publish_verdict = publish_verdict
        self._latest_serial = 0
        self._open_parts: deque[Part] = deque()
        self._unclaimed_parts: OrderedDict[int, Part] = OrderedDict()  # kept after the verdict, to match a late frame
        self._lock = threading.RLock()
        self._head_changed = threading.Condition(self._lock)
        self._not_full = threading.Condition(self._lock)
        self._stop_reason: str | None = None
        self._publish_start_time: float | None = None
        self._thread = threading.Thread(target=self._dispatch_verdicts, name="flawline-verdicts", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._open_parts)

    def trigger_part(self, part_id: int | None, trigger_time: float | None) -> Part:
        with self._lock:
            part = self._admit_part(self._validate_id(part_id), trigger_time)
            self._track_unclaimed_part(part)
            return part

    def claim_part(self, part: Part | int | None, trigger_time: float | None, source: str) -> Part:
        """Return the part that a frame belongs to: an already triggered part, or else a new one."""
        with self._lock:
            if not isinstance(part, Part):
                part_id = self._validate_id(part)
                part = self._find_unclaimed_part(part_id) or self._admit_part(part_id, trigger_time)
            if part.is_claimed:
                raise ConfigError(f"part {part.id} already has a frame", hint="push one frame per part")
            part.is_claimed, part.source = True, source
            if self._unclaimed_parts.get(part.id) is part:
                del self._unclaimed_parts[part.id]
            return part

    def attach_frame(self, part: Part, frame: Any) -> bool:
        """Retain `frame` for the recorder. Return False, and retain nothing, if `part` already has an outcome."""
        with self._lock:
            if part.outcome is None:
                part.frame = frame
            return part.outcome is None

    def set_outcome(self, part: Part, outcome: Outcome) -> None:
        """Has no effect if `part` already has an outcome."""
        with self._lock:
            if part.outcome is None:
                part.outcome = outcome
                # The deadline or the sink can still turn any outcome into a fault.
                if self._stored_verdicts.isdisjoint((outcome.result.verdict, Verdict.FAULT)):
                    part.frame = None
                if self._open_parts[0] is part:
                    self._head_changed.notify()

    def fault_undecided_parts(self, fault: Outcome) -> None:
        with self._lock:
            for part in self._open_parts:
                self.set_outcome(part, fault)

    def resume_sequence(self, part_id: int | None, reason: str) -> int:
        """Continue the sequence after `part_id`, and fault the skipped ids up to it. Return the next serial."""
        with self._lock:
            if part_id is not None and self._sequence.is_ahead(part_id):
                fault = Outcome.from_fault(Cause.MISSED_TRIGGER, reason)
                self.set_outcome(self._admit_part(part_id, None, reason), fault)
            self._sequence.reset_position(part_id)
            self._unclaimed_parts.clear()
            return self._latest_serial + 1

    def get_publish_duration(self) -> float:
        """Return the seconds that the listeners have spent on the current verdict, or 0 if they are idle."""
        start_time = self._publish_start_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    def wait_for_open_parts(self, timeout: float) -> bool:
        """Wait until the currently open parts are delivered. Return False on timeout."""
        with self._lock:
            last_part = self._open_parts[-1] if self._open_parts else None
        return last_part is None or self.is_dispatcher_thread() or last_part.delivered.wait(timeout)

    def stop_intake(self, reason: str) -> None:
        """Make new parts raise `StationError(reason)`. The thread exits after the last verdict."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            self._head_changed.notify()
            self._not_full.notify_all()

    def join_thread(self, timeout: float) -> None:
        self._thread.join(timeout)

    def is_dispatcher_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _validate_id(self, part_id: int | None) -> int | None:
        valid_ids = self._sequence.valid_ids
        if part_id is None:
            return None
        if not hasattr(part_id, "__index__") or operator.index(part_id) not in valid_ids:
            raise ConfigError(f"part id must be an integer from {valid_ids[0]} to {valid_ids[-1]}, got {part_id!r}")
        return operator.index(part_id)

    def _find_unclaimed_part(self, part_id: int | None) -> Part | None:
        part = None if part_id is None else self._unclaimed_parts.get(part_id)
        if part and (self._is_expired(part) or (part.delivered.is_set() and self._sequence.is_ahead(part.id))):
            return None  # the ids wrapped or were reset, so `part_id` identifies a new part
        return part

    def _admit_part(
        self, part_id: int | None, trigger_time: float | None, skip_reason: str = MISSED_TRIGGER_REASON
    ) -> Part:
        now = time.monotonic()
        trigger_time = now if trigger_time is None else min(trigger_time, now)
        self._not_full.wait_for(lambda: len(self._open_parts) < MAX_OPEN_PARTS or self._stop_reason)
        if self._stop_reason:
            raise StationError(self._stop_reason)
        previous_id = self._sequence.latest_id
        part_id = self._sequence.get_next_id() if part_id is None else part_id
        skipped_ids = self._sequence.advance_to_id(part_id)
        for skipped_id in skipped_ids or ():
            fault = Outcome.from_fault(Cause.MISSED_TRIGGER, skip_reason)
            self._track_unclaimed_part(self._append_part(skipped_id, trigger_time, fault))
        self._unclaimed_parts.pop(part_id, None)
        if skipped_ids is None:
            reason = f"part id {part_id} is out of sequence: the previous id was {previous_id}"
            return self._append_part(part_id, trigger_time, Outcome.from_fault(Cause.OUT_OF_SEQUENCE, reason))
        return self._append_part(part_id, trigger_time, None)

    def _append_part(self, part_id: int, trigger_time: float, outcome: Outcome | None) -> Part:
        self._latest_serial += 1
        part = Part(part_id, self._latest_serial, trigger_time, trigger_time + self._timeout, outcome=outcome)
        self._open_parts.append(part)
        if len(self._open_parts) == 1:
            self._head_changed.notify()
        return part

    def _track_unclaimed_part(self, part: Part) -> None:
        self._unclaimed_parts[part.id] = part
        self._unclaimed_parts.move_to_end(part.id)
        while self._is_expired(next(iter(self._unclaimed_parts.values()))):
            self._unclaimed_parts.popitem(last=False)

    def _is_expired(self, part: Part) -> bool:
        return part.delivered.is_set() and self._latest_serial - part.serial > MAX_ID_GAP

    def _dispatch_verdicts(self) -> None:
        while resolved := self._resolve_oldest_part():
            part, outcome = resolved
            if self._sink is not None:  # an empty `Outbox` is falsy
                outcome = self._sink.submit_outcome(part, outcome)
            self._publish_start_time = time.monotonic()
            latency, model = self._publish_start_time - part.trigger_time, outcome.model or self._get_model()
            part.inspection = Inspection(
                part.id, time.time() - latency, latency, outcome.result, outcome.cause, model, part.source
            )
            self._publish_verdict(part, part.inspection)
            self._publish_start_time = None
            with self._lock:
                self._open_parts.popleft()
                self._not_full.notify_all()
            part.frame = None
            part.delivered.set()

    def _resolve_oldest_part(self) -> tuple[Part, Outcome] | None:
        """Wait for the oldest part's outcome or timeout. Return None once intake has stopped and no part is open."""
        with self._lock:
            self._head_changed.wait_for(lambda: self._open_parts or self._stop_reason)
            if not self._open_parts:
                return None
            part = self._open_parts[0]
            self._head_changed.wait_for(lambda: part.outcome, part.due_time - time.monotonic())
            outcome = part.outcome
            if outcome is None or (outcome.result.verdict != Verdict.FAULT and time.monotonic() > part.due_time):
                deadline_text = f"within the deadline of {self._deadline * 1000:g} ms"
                if part.is_claimed:
                    outcome = Outcome.from_fault(Cause.LATE, f"late: no verdict {deadline_text}")
                else:
                    outcome = Outcome.from_fault(Cause.NO_FRAME, f"no frame received {deadline_text}")
                part.outcome = outcome
            return part, outcome
