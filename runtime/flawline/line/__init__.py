"""The line-side station: one verdict per part, by its deadline, and never a false pass."""

from flawline.line.core.part import Cause, Inspection, Part, StationError
from flawline.line.monitoring.alarms import Alarm
from flawline.line.station import Station

__all__ = ["Alarm", "Cause", "Inspection", "Part", "Station", "StationError"]
