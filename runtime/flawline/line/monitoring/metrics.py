"""Prometheus metrics at /metrics, and a health check at /health."""

import json
import socket
import socketserver
import threading
from collections.abc import Iterator
from typing import Any, Self

from flawline.errors import ConfigError, require_extra
from flawline.line.config import MetricsSettings
from flawline.line.core.part import Cause, Inspection, Part
from flawline.line.monitoring.alarms import Alarm
from flawline.line.station import Station
from flawline.result import Verdict

with require_extra("line"):
    from prometheus_client import CollectorRegistry, Counter, Histogram, MetricsHandler, ProcessCollector
    from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


def get_health(station: Station) -> dict[str, Any]:
    return {
        "ready": station.ready and Alarm.PLC not in station.alarms,
        "alarms": station.alarms.messages(),
        "model_checksum": station.model.checksum,
        "backend": station.model.backend,
    }


class MetricsServer:
    def __init__(self, station: Station, settings: MetricsSettings) -> None:
        self._station = station
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        verdict_counter = Counter("flawline_parts", "Parts, by verdict.", ["verdict"], registry=registry)
        cause_counter = Counter("flawline_faults", "Faults, by cause.", ["cause"], registry=registry)
        self._verdict_counters = {verdict: verdict_counter.labels(verdict.value) for verdict in Verdict}
        self._cause_counters = {cause: cause_counter.labels(cause.value) for cause in Cause}
        self._detection_counter = Counter("flawline_detections", "Detections, by class.", ["class"], registry=registry)
        self._latency_histogram = Histogram(
            "flawline_latency_seconds", "From trigger to verdict.", buckets=LATENCY_BUCKETS, registry=registry
        )
        try:
            self._server = _Server(station, registry, settings)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {settings.host}:{settings.port}: {error.strerror}", hint="check the [metrics] table"
            ) from error
        self.port: int = self._server.server_address[1]
        station.add_listener(self._count_verdict)
        threading.Thread(target=self._server.serve_forever, args=[0.1], name="flawline-metrics", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def collect(self) -> Iterator[Metric]:
        station = self._station
        yield GaugeMetricFamily("flawline_ready", "1 if parts can be inspected.", get_health(station)["ready"])
        yield GaugeMetricFamily("flawline_open_parts", "Parts that await their verdict.", station.open_part_count)
        yield GaugeMetricFamily("flawline_queued_frames", "Frames that await the detector.", station.queued_frame_count)
        alarms = GaugeMetricFamily("flawline_alarm", "1 while the alarm is active.", labels=["alarm"])
        for alarm in Alarm:
            alarms.add_metric([alarm.name.lower()], alarm in station.alarms)
        yield alarms
        for name, value in station.drift.get_medians().items():
            yield GaugeMetricFamily(f"flawline_frame_{name}", "Median of recent frames.", value)
        yield InfoMetricFamily(
            "flawline_model",
            "The model in use.",
            {"checksum": station.model.checksum, "backend": station.model.backend},
        )

    def _count_verdict(self, _: Part, inspection: Inspection) -> None:
        self._verdict_counters[inspection.verdict].inc()
        self._latency_histogram.observe(inspection.latency)
        if inspection.cause:
            self._cause_counters[inspection.cause].inc()
        for class_id in inspection.result.class_ids.tolist():
            self._detection_counter.labels(inspection.model.manifest.classes[class_id]).inc()


class _Handler(MetricsHandler):
    server: "_Server"
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path == "/health":
            state = get_health(self.server.station)
            self.send_response(200 if state["ready"] else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(state).encode())
        else:
            self.send_error(404, "The paths are /metrics and /health")


class _Server(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which does a DNS lookup of its own host name."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, station: Station, registry: CollectorRegistry, settings: MetricsSettings) -> None:
        self.station, self.registry = station, registry
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        super().__init__((settings.host, settings.port), _Handler)
