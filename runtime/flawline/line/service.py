"""Runs a configured line as a process: signal handling, verdict output and shutdown order."""

import gc
import json
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from flawline.errors import FlawlineError
from flawline.line.config import LineSettings, read_config
from flawline.line.core.part import Inspection, StationError
from flawline.line.monitoring.alarms import Alarm, logger
from flawline.line.plc.outbox import Outbox
from flawline.line.settings import DetectorSettings, StationSettings
from flawline.line.station import Station
from flawline.line.storage.writer import BackgroundWriter

POLL_INTERVAL_SECONDS = 0.05
MAX_QUEUED_LINES = 10_000


def run_line(config_path: Path, as_json: bool) -> None:
    """Run on the main thread until SIGTERM, SIGINT or the end of a video file. Raise if the station or source fails."""
    settings = read_config(config_path)
    signals: set[int] = set()
    with ExitStack() as stack:
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            previous_handler = signal.signal(signal_number, lambda number, _: signals.add(number))
            stack.callback(signal.signal, signal_number, previous_handler)
        printer = BackgroundWriter[Inspection](
            "printed lines", lambda batch: _print_inspections(batch, as_json), MAX_QUEUED_LINES, batch_size=100
        )
        stack.callback(printer.close)
        sink = Outbox(settings.deadline, settings.modbus.timeout) if settings.modbus else None
        station = stack.enter_context(
            Station(settings.model, printer.enqueue_item, sink=sink, **settings.get_values(StationSettings))
        )
        source = settings.source.create_source(station, is_triggered=settings.modbus is not None)
        if settings.metrics:
            from flawline.line.monitoring.metrics import MetricsServer

            port = stack.enter_context(MetricsServer(station, settings.metrics)).port
            logger.info("serving /metrics and /health on %s:%d", settings.metrics.host, port)
        stack.enter_context(source)
        if settings.modbus:
            from flawline.line.plc.modbus import ModbusLink

            # Closed first, while the source can still push frames for the open parts.
            stack.enter_context(ModbusLink(station, settings.modbus, source.request_frame))

        gc.freeze()  # a full collection would traverse every imported module, and delay verdicts
        was_ready = False
        while not (
            source.finished.wait(POLL_INTERVAL_SECONDS) or station.failure or signals & {signal.SIGTERM, signal.SIGINT}
        ):
            if signal.SIGHUP in signals:
                signals.remove(signal.SIGHUP)
                threading.Thread(target=_reload_model, args=[station, config_path, settings], daemon=True).start()
            if station.ready and not was_ready:
                logger.info("ready")
            was_ready = station.ready
            station.alarms.update_alarm(Alarm.PRINTING, printer.get_alarm_message())
    if source.error:
        raise source.error
    if station.failure:
        raise StationError(station.failure)


def _reload_model(station: Station, config_path: Path, active_settings: LineSettings) -> None:
    try:
        settings = read_config(config_path)
    except FlawlineError as error:
        station.alarms.set_alarm(Alarm.RELOAD, f"the previous model remains active: {error}")
        return
    restart_keys = type(active_settings).model_fields.keys() - DetectorSettings.model_fields.keys() - {"model"}
    if changed_keys := sorted(key for key in restart_keys if getattr(settings, key) != getattr(active_settings, key)):
        logger.warning("%s: restart the line to apply the change to %s", config_path, ", ".join(changed_keys))
    with suppress(Exception):  # `Station.reload` sets the alarm
        station.reload(settings.model, **settings.get_values(DetectorSettings))


def _print_inspections(batch: list[Inspection], as_json: bool) -> None:
    lines = [json.dumps(inspection.as_dict()) if as_json else _format_inspection(inspection) for inspection in batch]
    # Bypasses sys.stdout: with a stalled reader, its lock would still be held at process exit.
    with open(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", errors="backslashreplace") as output:  # noqa: PTH123
        output.write("\n".join(lines) + "\n")


def _format_inspection(inspection: Inspection) -> str:
    columns = [f"{inspection.part_id:>7}", f"{inspection.verdict:<6}", f"{inspection.latency * 1000:7.1f} ms"]
    return "  ".join(filter(None, [*columns, inspection.source, inspection.reason]))
