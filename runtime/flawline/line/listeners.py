"""The last stage of a verdict: the user's callback, the records, the drift monitor and the metrics."""

from collections.abc import Callable

from flawline.line.core.part import Inspection, Part
from flawline.line.monitoring.alarms import Alarm, Alarms

Listener = Callable[[Part, Inspection], object]


class ListenerGroup:
    """Calls the listeners in the order of registration. An exception in one sets an alarm, and skips no other."""

    def __init__(self, alarms: Alarms) -> None:
        self.failure: str | None = None  # permanent once a listener has hung
        self._alarms = alarms
        self._listeners: tuple[Listener, ...] = ()

    def add_listener(self, listener: Listener) -> None:
        self._listeners = (*self._listeners, listener)

    def publish_verdict(self, part: Part, inspection: Inspection) -> None:
        error_message = None
        for listener in self._listeners:
            try:
                listener(part, inspection)
            except BaseException as error:  # SystemExit too, which would silently end the dispatcher thread
                error_message = f"the callback failed on part {part.id}: {error!r}"
        self._alarms.update_alarm(Alarm.CALLBACK, self.failure or error_message)

    def set_failure(self, reason: str) -> None:
        self.failure = reason
        self._alarms.set_alarm(Alarm.CALLBACK, reason)
