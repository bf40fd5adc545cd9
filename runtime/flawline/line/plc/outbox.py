"""The queue of verdicts for a PLC, which acknowledges them one at a time."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from flawline.line.core.part import Cause, Outcome, Part
from flawline.result import Verdict

MAX_QUEUED_ENTRIES = 2000

_UNACKNOWLEDGED_FAULT = Cause.PLC_LINK, "the part passed, but the session ended before the PLC acknowledged the pass"
_OVERDUE_FAULT = Cause.LATE, "late: the part passed, but the PLC did not acknowledge the pass by the deadline"


@dataclass(eq=False)
class OutboxEntry:
    part: Part
    outcome: Outcome
    resolved: threading.Event = field(default_factory=threading.Event)

    @property
    def is_pass(self) -> bool:
        return self.outcome.result.verdict == Verdict.PASS

    def revoke_pass(self, cause: Cause, reason: str) -> None:
        """Resolve the entry. A pass becomes a fault, and any other verdict is unchanged."""
        if self.is_pass:
            self.outcome = self.outcome.convert_to_fault(cause, reason)
        self.resolved.set()


class Outbox:
    """The `VerdictSink` for a PLC. A pass is final only once acknowledged, since the PLC diverts a part without one.

    Other verdicts don't block. The dispatcher thread calls `submit_outcome`, and the link's thread the other methods.
    `deadline` is the station's, and `timeout` the link's, in seconds.
    """

    def __init__(self, deadline: float, timeout: float) -> None:
        self.current_entry: OutboxEntry | None = None  # awaits acknowledgement
        self.offer_time = 0.0
        self.is_withdrawn = False  # `current_entry` is an overdue pass, which must be cleared from the registers
        self._deadline = deadline
        self._resolve_timeout = deadline + 3 * timeout  # reached only if the link is blocked on the station
        self._wake_link: Callable[[], object] = lambda: None
        self._queue: deque[OutboxEntry] = deque(maxlen=MAX_QUEUED_ENTRIES)
        self._first_serial: float = math.inf
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self.current_entry or self._queue)

    def submit_outcome(self, part: Part, outcome: Outcome) -> Outcome:
        """Queue `outcome`, and return the final outcome. For a pass, block until it is acknowledged or revoked."""
        entry = OutboxEntry(part, outcome)
        with self._lock:
            if part.serial >= self._first_serial:
                self._queue.append(entry)
            else:
                entry.revoke_pass(*_UNACKNOWLEDGED_FAULT)
        self._wake_link()
        if entry.is_pass and not entry.resolved.wait(self._resolve_timeout):
            entry.revoke_pass(*_UNACKNOWLEDGED_FAULT)
        return entry.outcome

    def open_session(self, first_serial: int, wake_link: Callable[[], object]) -> None:
        """Accept the verdicts of parts from `first_serial` on, and call `wake_link` after each submission."""
        with self._lock:
            self._first_serial, self._wake_link = first_serial, wake_link

    def close_session(self) -> None:
        with self._lock:
            for entry in filter(None, [self.current_entry, *self._queue]):
                entry.revoke_pass(*_UNACKNOWLEDGED_FAULT)
            self._queue.clear()
            self.current_entry, self._first_serial = None, math.inf

    def advance_queue(self, is_acknowledged: bool) -> bool:
        """Call after each read of the PLC's registers. Return True if `current_entry` is a new entry."""
        with self._lock:
            if self.current_entry and is_acknowledged:
                self.current_entry.resolved.set()
                self.current_entry = None
            elif self.current_entry and self.is_withdrawn:
                # Only a read after the withdrawal proves that the PLC did not accept the pass just before it.
                self.current_entry.revoke_pass(*_OVERDUE_FAULT)
            if self._queue and self._is_overdue(self._queue[-1]):  # a pass blocks the dispatcher, so it is always last
                self._queue[-1].revoke_pass(*_OVERDUE_FAULT)
            if is_new := bool(self._queue and not self.current_entry):
                self.current_entry, self.offer_time = self._queue.popleft(), time.monotonic()
            self.is_withdrawn = self.current_entry is not None and self._is_overdue(self.current_entry)
            return is_new

    def _is_overdue(self, entry: OutboxEntry) -> bool:
        return entry.is_pass and time.monotonic() > entry.part.trigger_time + self._deadline
