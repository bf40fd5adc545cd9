"""Conditions that need an operator's attention, and remain active until their cause is resolved."""

import enum
import logging
import re

logger = logging.getLogger("flawline.line")


class Alarm(enum.IntEnum):
    """A condition that needs attention. The value is the alarm's bit index in the Modbus alarm register."""

    BACKEND = 0
    SOURCE = 1
    PLC = 2
    RECORDS = 3
    IMAGES = 4
    DRIFT = 5
    RELOAD = 6
    CALLBACK = 7
    PRINTING = 8
    DISK = 9


class Alarms:
    """The active alarms. Any thread may set or clear one without blocking: only `log_changes` writes to the log."""

    def __init__(self) -> None:
        self._active_messages: dict[Alarm, str] = {}
        self._unlogged_messages: dict[Alarm, str] = {}
        self._logged_templates: dict[Alarm, str] = {}

    def set_alarm(self, alarm: Alarm, message: str, *, quiet: bool = False) -> None:
        """Activate `alarm`. `quiet` suppresses the log entry, for a state that is normal during startup."""
        self._active_messages[alarm] = message  # first, or `log_changes` could log a new alarm as cleared
        if not quiet:
            self._unlogged_messages[alarm] = message

    def clear_alarm(self, alarm: Alarm) -> None:
        self._active_messages.pop(alarm, None)

    def update_alarm(self, alarm: Alarm, message: str | None) -> None:
        """Set `alarm`, or clear it if `message` is None."""
        if message is not None:
            self.set_alarm(alarm, message)
        else:
            self.clear_alarm(alarm)

    def __contains__(self, alarm: Alarm) -> bool:
        return alarm in self._active_messages

    def messages(self) -> dict[str, str]:
        """Return the message of each active alarm, keyed by the alarm's lowercase name."""
        return {alarm.name.lower(): message for alarm, message in self._active_messages.copy().items()}

    def log_changes(self) -> None:
        for alarm in Alarm:
            if message := self._unlogged_messages.pop(alarm, None):
                template = re.sub(r"\d+", "", message)  # a change in the numbers alone is not logged again
                if self._logged_templates.get(alarm) != template:
                    logger.warning("%s alarm: %s", alarm.name.lower(), message)
                self._logged_templates[alarm] = template
            if alarm in self._logged_templates and alarm not in self:
                logger.info("%s alarm cleared", alarm.name.lower())
                del self._logged_templates[alarm]
