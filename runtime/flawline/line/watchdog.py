"""The thread that detects a hung backend or listener, and updates and logs the alarms."""

import threading
from collections.abc import Callable

from flawline.line.core.dispatcher import VerdictDispatcher
from flawline.line.core.workers import DetectorWorkerPool
from flawline.line.listeners import ListenerGroup
from flawline.line.monitoring.alarms import Alarm, Alarms
from flawline.line.monitoring.drift import DriftMonitor
from flawline.line.storage.recorder import Recorder

CHECK_INTERVAL_SECONDS = 0.05


class Watchdog:
    """`get_workers` returns the current workers, which a reload replaces. `hang_timeout` is in seconds."""

    def __init__(
        self,
        hang_timeout: float,
        get_workers: Callable[[], DetectorWorkerPool],
        dispatcher: VerdictDispatcher,
        listeners: ListenerGroup,
        drift: DriftMonitor,
        recorder: Recorder | None,
        alarms: Alarms,
    ) -> None:
        self._closing = threading.Event()

        def run_checks() -> None:
            while not self._closing.wait(CHECK_INTERVAL_SECONDS):
                get_workers().check_progress(hang_timeout)
                if dispatcher.get_publish_duration() > hang_timeout:
                    failure = f"the verdict callback hung: it did not return in {hang_timeout:g} s"
                    dispatcher.stop_intake(failure)  # first, so that `trigger` raises as soon as the failure is visible
                    listeners.set_failure(failure)
                alarms.update_alarm(Alarm.BACKEND, get_workers().failure)
                alarms.update_alarm(Alarm.DRIFT, drift.describe_drift(get_workers().model))
                if recorder:
                    recorder.update_alarms()
                alarms.log_changes()

        self._thread = threading.Thread(target=run_checks, name="flawline-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
