import http.client
import json
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from flawline.errors import ConfigError
from flawline.line import Alarm
from flawline.line.config import MetricsSettings
from flawline.line.monitoring.metrics import MetricsServer
from support.line_helpers import TIMEOUT_SECONDS, make_defective_frame, make_good_frame


@pytest.fixture
def monitor(station):
    with MetricsServer(station, MetricsSettings(port=0)) as monitor:
        yield monitor


def fetch_path(monitor, path):
    with closing(http.client.HTTPConnection("127.0.0.1", monitor.port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_metrics_count_verdicts_causes_and_detections(station, monitor):
    for part_id, frame in [(1, make_good_frame()), (2, make_defective_frame(2)), (4, make_good_frame())]:
        station.push(frame, part_id).wait(TIMEOUT_SECONDS)
    families = text_string_to_metric_families(fetch_path(monitor, "/metrics")[1])
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    expected = {
        ("flawline_parts_total", "pass"): 2,
        ("flawline_parts_total", "reject"): 1,
        ("flawline_parts_total", "fault"): 1,
        ("flawline_faults_total", "missed_trigger"): 1,
        ("flawline_faults_total", "late"): 0,
        ("flawline_detections_total", "speck"): 2,
        ("flawline_latency_seconds_count",): 4,
        ("flawline_ready",): 1,
        ("flawline_alarm", "source"): 0,
    }
    assert {key: samples[key] for key in expected} == expected


@pytest.mark.parametrize(("alarm", "expected_status"), [(Alarm.SOURCE, 503), (Alarm.PLC, 503), (Alarm.RELOAD, 200)])
def test_health_fails_only_while_parts_cannot_be_inspected(station, monitor, alarm, expected_status):
    assert fetch_path(monitor, "/health")[0] == 200
    station.alarms.set_alarm(alarm, "test message")
    actual_status, body = fetch_path(monitor, "/health")
    assert (actual_status, json.loads(body)["alarms"]) == (expected_status, {alarm.name.lower(): "test message"})


def test_server_listens_on_loopback_and_returns_404_for_other_paths(monitor):
    assert monitor._server.server_address[0] == "127.0.0.1"
    assert fetch_path(monitor, "/records.sqlite")[0] == 404


def test_port_in_use_error_names_the_address(station, monitor):
    with pytest.raises(ConfigError, match=rf"127.0.0.1:{monitor.port}.*\[metrics\]"):
        MetricsServer(station, MetricsSettings(port=monitor.port))
