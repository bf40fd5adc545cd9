"""`flawline line` as a process."""

import http.client
import json
import resource
import signal
import sqlite3
import sys
from contextlib import closing

import pytest
import simulated_plc as registers

from flawline.images import write_image
from support.line_helpers import (
    LONG_TIMEOUT_MS,
    TIMEOUT_SECONDS,
    make_defective_frame,
    make_good_frame,
    read_rows,
    wait_until,
)

SOURCE_TABLE = "[folder]\npath = 'incoming'\nsettle_ms = 1\n"
RECORDS_TABLE = "[records]\nfolder = 'records'\n"

# The backend fails on the first frame from a worker thread. The parity check runs on the main thread.
FAILING_BACKEND_PRELUDE = """
import threading
from flawline.backends.cpu.backend import CpuBackend
finish = CpuBackend.finish_jobs
CpuBackend.finish_jobs = lambda *args: finish(*args) if threading.current_thread() is threading.main_thread() else {}
"""


@pytest.fixture
def image_writer(tmp_path):
    return lambda name, frame: write_image(tmp_path / "incoming" / f"{name}.png", frame)


def format_modbus_table(plc):
    return f"[modbus]\nhost = '127.0.0.1'\nport = {plc.port}\ntimeout_ms = {LONG_TIMEOUT_MS}\n"


def test_sigterm_finishes_the_open_part(config_writer, line_launcher, plc, image_writer, tmp_path):
    line = line_launcher(config_writer(SOURCE_TABLE + RECORDS_TABLE + format_modbus_table(plc) + "[metrics]\nport = 0"))
    port = int(line.wait_for_log("serving /metrics and /health on 127.0.0.1:").rpartition(":")[2])

    def fetch_metrics():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    wait_until(lambda: plc.ready)
    plc.trigger()
    wait_until(lambda: "flawline_open_parts 1.0" in fetch_metrics())
    line.process.terminate()
    wait_until(lambda: not plc.ready)
    image_writer(1, make_defective_frame())
    exit_code, printed_verdicts = line.wait_for_exit()
    assert (exit_code, [record["verdict"] for record in printed_verdicts]) == (0, ["reject"])
    assert plc.results.get_nowait() == (1, "reject", 0)
    assert [row["verdict"] for row in read_rows(tmp_path / "records")] == ["reject"]
    assert not plc.registers[registers.SESSION]


def test_committed_records_survive_sigkill_and_restart_appends_to_them(
    config_writer, line_launcher, image_writer, tmp_path
):
    config_path, records_directory = config_writer(SOURCE_TABLE + RECORDS_TABLE), tmp_path / "records"
    for index in range(100):
        image_writer(f"{index:03}", make_defective_frame())
    line = line_launcher(config_path)
    line.read_verdict()
    committed_rows = wait_until(lambda: [tuple(row) for row in read_rows(records_directory)])
    line.process.kill()
    line.wait_for_exit()

    line = line_launcher(config_path)
    line.wait_for_log("ready")
    image_writer("last", make_good_frame())
    wait_until(lambda: line.read_verdict()["source"] == "last.png")
    line.process.send_signal(signal.SIGINT)
    assert line.wait_for_exit()[0] == 0
    rows = read_rows(records_directory)
    assert [tuple(row) for row in rows[: len(committed_rows)]] == committed_rows
    assert len({row["source"] for row in rows}) == len(rows)
    assert rows[-1]["source"] == "last.png"
    with closing(sqlite3.connect(records_directory / "records.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_full_disk_sets_alarms_and_loses_no_verdict_or_record(config_writer, line_launcher, image_writer, tmp_path):
    line = line_launcher(config_writer(SOURCE_TABLE + RECORDS_TABLE))
    line.wait_for_log("ready")
    _, hard_limit = limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(line.process.pid, resource.RLIMIT_FSIZE, (0, hard_limit))  # every write to a file now fails
    image_writer(1, make_defective_frame())
    line.wait_for_log("records alarm: cannot write records")
    line.wait_for_log("images alarm: cannot write images")
    image_writer(2, make_good_frame())
    assert [line.read_verdict()["verdict"] for _ in range(2)] == ["reject", "pass"]
    resource.prlimit(line.process.pid, resource.RLIMIT_FSIZE, limits)
    line.wait_for_log("records alarm cleared")
    line.wait_for_log("images alarm cleared")
    rows = read_rows(tmp_path / "records")
    assert [row["verdict"] for row in rows] == ["reject", "pass"]
    assert [path.name for path in (tmp_path / "records" / "images").iterdir()] == [rows[0]["image"]]


@pytest.mark.parametrize(
    ("failure_expression", "settings", "message"),
    [("1 / 0", "", "division by zero"), ("threading.Event().wait()", "hang_timeout_ms = 200\n", "the backend hung")],
    ids=["failed", "hung"],
)
def test_backend_failure_faults_the_part_and_exits_nonzero(
    config_writer, line_launcher, plc, image_writer, failure_expression, settings, message
):
    config_path = config_writer(settings + SOURCE_TABLE + RECORDS_TABLE + format_modbus_table(plc))
    line = line_launcher(config_path, FAILING_BACKEND_PRELUDE.format(failure_expression))
    wait_until(lambda: plc.ready)
    image_writer(plc.trigger(), make_good_frame())
    exit_code, printed_verdicts = line.wait_for_exit()
    assert (exit_code, [record["cause"] for record in printed_verdicts]) == (1, ["backend"])
    assert line.log_lines[-1].startswith("error:") and message in line.log_lines[-1]
    assert plc.results.get_nowait() == (1, "fault", 9)
    assert not plc.ready
    assert [row["cause"] for row in read_rows(config_path.parent / "records")] == ["backend"]


def test_sighup_reloads_the_model_and_replay_lists_changed_verdicts(
    config_writer, line_launcher, image_writer, lenient_bundle, cli
):
    config_path = config_writer(SOURCE_TABLE + RECORDS_TABLE)
    line = line_launcher(config_path)
    image_writer(1, make_defective_frame())
    image_writer(2, make_defective_frame(gray_level=210))
    assert [line.read_verdict()["verdict"] for _ in range(2)] == ["reject", "reject"]

    config_writer(SOURCE_TABLE + RECORDS_TABLE, model="missing")
    line.process.send_signal(signal.SIGHUP)
    assert "missing" in line.wait_for_log("the previous model remains active")
    image_writer(3, make_defective_frame(gray_level=210))
    assert line.read_verdict()["verdict"] == "reject"

    config_writer("queue_size = 3\n" + SOURCE_TABLE + RECORDS_TABLE, model=lenient_bundle)
    line.process.send_signal(signal.SIGHUP)
    line.wait_for_log("restart the line to apply the change to queue_size")
    line.wait_for_log("reload alarm cleared")
    image_writer(4, make_defective_frame(gray_level=210))
    assert line.read_verdict()["verdict"] == "pass"

    records_directory = config_path.parent / "records"
    wait_until(
        lambda: len(read_rows(records_directory)) == 4 and len(list(records_directory.glob("images/*.png"))) == 3
    )
    replayed = cli.run("line", config_path, "--replay", lenient_bundle, "--json")
    changes = [json.loads(record) for record in replayed.stdout.splitlines()]
    assert [(record["part"], record["before"], record["after"]) for record in changes] == [
        (2, "reject", "pass"),
        (3, "reject", "pass"),
    ]
    assert "2 of 3 verdicts change" in replayed.stderr


def test_config_error_prints_one_line_and_exits_nonzero(config_writer, line_launcher):
    line = line_launcher(config_writer("[folder]\npath = 'missing'"))
    assert line.wait_for_exit() == (1, [])
    assert line.log_lines[-1].endswith("set folder.path to a writable directory\n")
    assert "Traceback" not in "".join(line.log_lines)
