"""The handshake, against a pymodbus server on loopback that runs the PLC's side of it."""

import queue
import time

import pytest
import simulated_plc as registers

from flawline.errors import ConfigError
from flawline.line import Alarm, Cause
from flawline.line.config import PLC_ID_SETTINGS, ModbusSettings
from flawline.line.plc import modbus
from flawline.line.plc.modbus import ModbusLink
from flawline.line.plc.outbox import Outbox
from support.line_helpers import (
    LONG_TIMEOUT_MS,
    TIMEOUT_SECONDS,
    make_defective_frame,
    make_good_frame,
    read_rows,
    wait_for_outcome,
    wait_until,
)


class LinkedStation:
    """A station linked to the PLC, with the test as its camera."""

    def __init__(self, plc, station, **settings):
        self.plc, self.station, self.requested_parts = plc, station, queue.Queue()
        settings = {"host": "127.0.0.1", "port": plc.port, "timeout_ms": LONG_TIMEOUT_MS} | settings
        self.link = ModbusLink(station, ModbusSettings(**settings), self.requested_parts.put)

    def trigger_part(self, step=1):
        wait_until(lambda: self.plc.ready)
        self.plc.trigger(step)
        return self.requested_parts.get(timeout=TIMEOUT_SECONDS)

    def read_result(self):
        return self.plc.results.get(timeout=TIMEOUT_SECONDS)

    def inspect_frame(self, frame):
        self.station.push(frame, self.trigger_part())
        return self.read_result()

    def create_unacknowledged_pass(self):
        """Return a part whose pass is unacknowledged, with a second pass pending after it."""
        part, next_part = self.trigger_part(), self.trigger_part()
        self.plc.is_running = False
        self.station.push(make_good_frame(), part)
        self.station.push(make_good_frame(), next_part)
        wait_until(lambda: next_part.outcome)
        wait_until(lambda: self.plc.registers[registers.VERDICT] == 1)
        return part

    def close(self):
        self.plc.is_running = True
        self.station.fault_undecided_parts(Cause.STOPPING, "the test has ended")
        self.link.close()


@pytest.fixture
def linked_station_factory(plc, station_factory, monkeypatch, tmp_path):
    monkeypatch.setattr(modbus, "RETRY_INTERVAL_SECONDS", 0.02)
    linked_stations = []

    def create_linked_station(**settings):
        sink = Outbox(deadline=LONG_TIMEOUT_MS / 1000, timeout=LONG_TIMEOUT_MS / 1000)
        linked_stations.append(
            LinkedStation(plc, station_factory(sink=sink, records={"folder": tmp_path}, **PLC_ID_SETTINGS), **settings)
        )
        return linked_stations[-1]

    yield create_linked_station
    for linked_station in linked_stations:
        linked_station.close()


@pytest.fixture
def linked_station(linked_station_factory):
    return linked_station_factory()


@pytest.fixture
def record_reader(tmp_path):
    def read_records(row_count):
        wait_until(lambda: len(read_rows(tmp_path)) >= row_count)
        return [(row["part"], row["cause"] or row["verdict"]) for row in read_rows(tmp_path)[:row_count]]

    return read_records


def test_each_verdict_reaches_the_plc_once_with_its_part_id(linked_station, plc):
    assert linked_station.inspect_frame(make_good_frame()) == (1, "pass", 0)
    assert linked_station.inspect_frame(make_defective_frame()) == (2, "reject", 0)
    assert linked_station.inspect_frame(make_good_frame() * 0) == (3, "fault", Cause.BAD_FRAME.code)
    wait_until(lambda: not plc.registers[registers.VERDICT])
    assert plc.results.empty()


def test_register_offsets_match_the_documented_map(linked_station, plc):
    part = linked_station.trigger_part()
    plc.is_running = False
    linked_station.station.push(make_defective_frame(3), part)
    wait_until(lambda: plc.registers[9])
    block = list(plc.registers)
    assert block[0] == block[4] != 0
    assert (block[1], block[2], block[5], block[7:]) == (1, 0, 1, [0, 1, 2, 0, 3, 1, 1])


def test_results_are_queued_until_acknowledged(linked_station, plc):
    parts = [linked_station.trigger_part() for _ in range(3)]
    plc.is_running = False
    for part, frame in zip(parts, (make_defective_frame(), make_good_frame(), make_defective_frame()), strict=True):
        linked_station.station.push(frame, part)
    wait_until(lambda: all(part.outcome for part in parts))
    plc.is_running = True
    assert [linked_station.read_result()[:2] for _ in parts] == [(1, "reject"), (2, "pass"), (3, "reject")]


def test_heartbeat_and_alarm_registers_are_updated(linked_station, plc):
    wait_until(lambda: plc.ready)
    heartbeat = plc.registers[registers.HEARTBEAT]
    wait_until(lambda: plc.registers[registers.HEARTBEAT] != heartbeat)
    linked_station.station.alarms.set_alarm(Alarm.SOURCE, "the camera was disconnected")
    wait_until(lambda: plc.registers[registers.ALARMS] == 0b10 and not plc.ready)


def test_missed_triggers_are_reported_across_id_wraparound(plc, linked_station_factory):
    plc.registers[registers.TRIGGER] = 65533
    linked_station = linked_station_factory()
    assert linked_station.inspect_frame(make_good_frame()) == (65534, "pass", 0)
    linked_station.station.push(make_good_frame(), linked_station.trigger_part(step=3))
    missed_result = ("fault", Cause.MISSED_TRIGGER.code)
    assert [linked_station.read_result() for _ in range(3)] == [
        (65535, *missed_result),
        (1, *missed_result),
        (2, "pass", 0),
    ]


def test_missed_first_trigger_is_reported(linked_station):
    linked_station.trigger_part(step=2)
    assert linked_station.read_result() == (1, "fault", Cause.MISSED_TRIGGER.code)


@pytest.mark.parametrize("retain_memory", [False, True])
def test_plc_restart_before_acknowledgement_discards_the_pass(linked_station, plc, record_reader, retain_memory):
    linked_station.create_unacknowledged_pass()
    plc.power_off()
    wait_until(lambda: Alarm.PLC in linked_station.station.alarms)
    plc.is_running = True
    plc.power_on(retain_memory)
    assert linked_station.inspect_frame(make_defective_frame()) == (3 if retain_memory else 1, "reject", 0)
    assert plc.results.empty()
    assert Alarm.PLC not in linked_station.station.alarms
    assert record_reader(2) == [(1, "plc_link"), (2, "plc_link")]


def test_plc_restart_faults_the_open_part_and_ignores_its_frame(linked_station, plc):
    old_part = linked_station.trigger_part()
    plc.power_off()
    assert wait_for_outcome(old_part) == "plc_link"
    plc.power_on()
    new_part = linked_station.trigger_part()
    assert new_part.id == old_part.id
    linked_station.station.push(make_good_frame(), old_part)
    linked_station.station.push(make_defective_frame(), new_part)
    assert linked_station.read_result() == (1, "reject", 0)


def test_plc_program_restart_on_an_open_connection_discards_the_pass(linked_station, plc):
    linked_station.create_unacknowledged_pass()
    plc.registers[: registers.SESSION] = [0] * registers.SESSION
    plc.is_running = True
    assert linked_station.inspect_frame(make_defective_frame()) == (1, "reject", 0)


def test_parts_triggered_while_disconnected_are_faults(linked_station, plc, verdict_queue):
    linked_station.inspect_frame(make_good_frame())
    assert verdict_queue.pop_next().verdict == "pass"
    plc.power_off()
    plc.trigger(step=2)
    plc.power_on(retain_memory=True)
    assert linked_station.inspect_frame(make_good_frame()) == (4, "pass", 0)
    assert [verdict_queue.pop_next().verdict for _ in range(3)] == ["fault", "fault", "pass"]


def test_pass_unacknowledged_at_the_deadline_is_withdrawn(linked_station, plc, record_reader):
    linked_station.create_unacknowledged_pass().trigger_time -= linked_station.station.settings.deadline
    wait_until(lambda: plc.registers[registers.VERDICT] == 3)
    plc.is_running = True
    assert [linked_station.read_result(), linked_station.read_result()] == [
        (1, "fault", Cause.LATE.code),
        (2, "pass", 0),
    ]
    assert record_reader(2) == [(1, "late"), (2, "pass")]


def test_overdue_pass_queued_behind_another_result_is_late_immediately(linked_station, plc, record_reader):
    first_part, second_part = linked_station.trigger_part(), linked_station.trigger_part()
    plc.is_running = False
    linked_station.station.push(make_defective_frame(), first_part)
    linked_station.station.push(make_good_frame(), second_part)
    wait_until(lambda: second_part.outcome)
    second_part.trigger_time -= linked_station.station.settings.deadline
    assert record_reader(2) == [(1, "reject"), (2, "late")]
    plc.is_running = True
    assert [linked_station.read_result(), linked_station.read_result()] == [
        (1, "reject", 0),
        (2, "fault", Cause.LATE.code),
    ]


def test_pass_acknowledged_during_withdrawal_is_recorded_as_a_pass(linked_station, plc, record_reader, monkeypatch):
    part, write_registers = linked_station.create_unacknowledged_pass(), linked_station.link._write_registers

    async def scan_then_write_registers(client, new_registers):
        if new_registers.verdict != 1 and not plc.is_running:
            plc.run_scan_cycle()
            plc.is_running = True
        await write_registers(client, new_registers)

    monkeypatch.setattr(linked_station.link, "_write_registers", scan_then_write_registers)
    part.trigger_time -= linked_station.station.settings.deadline
    assert [linked_station.read_result(), linked_station.read_result()] == [(1, "pass", 0), (2, "pass", 0)]
    assert record_reader(1) == [(1, "pass")]


def test_acknowledgement_timeout_ends_the_session(linked_station, plc):
    linked_station.create_unacknowledged_pass()
    session, original_settings = plc.registers[registers.SESSION], linked_station.link._settings
    linked_station.link._settings = original_settings.model_copy(update={"timeout_ms": 1})
    wait_until(lambda: Alarm.PLC in linked_station.station.alarms)
    linked_station.link._settings = original_settings
    wait_until(lambda: plc.registers[registers.SESSION] not in (0, session))
    assert not plc.registers[registers.VERDICT]
    plc.is_running = True
    wait_until(lambda: plc.ready)
    assert plc.results.empty()


def test_link_retries_until_the_plc_starts(plc, linked_station_factory):
    plc.power_off()
    linked_station = linked_station_factory()
    wait_until(lambda: "modbus.host" in linked_station.station.alarms.messages()["plc"])
    plc.power_on()
    assert linked_station.inspect_frame(make_good_frame()) == (1, "pass", 0)


def test_invalid_address_is_named_in_the_alarm(linked_station_factory):
    linked_station = linked_station_factory(address=100)
    wait_until(
        lambda: "14 holding registers from modbus.address 100" in linked_station.station.alarms.messages()["plc"]
    )


def test_close_sends_the_last_result_and_clears_the_registers(linked_station, plc):
    linked_station.station.push(make_defective_frame(), linked_station.trigger_part())
    linked_station.link.close()
    assert linked_station.read_result() == (1, "reject", 0)
    assert not any(plc.registers[registers.SESSION : registers.RESULT_NUMBER])


def test_link_requires_part_ids_that_fit_a_register(station, plc):
    with pytest.raises(ConfigError, match="last_id=65535"):
        ModbusLink(station, ModbusSettings(host="127.0.0.1", port=plc.port), print)


def test_link_requires_a_station_with_an_outbox_sink(station_factory, plc):
    with pytest.raises(ConfigError, match="sink is None; pass sink=Outbox"):
        ModbusLink(station_factory(**PLC_ID_SETTINGS), ModbusSettings(host="127.0.0.1", port=plc.port), print)


def test_deadline_includes_the_polling_delay(linked_station, plc):
    wait_until(lambda: plc.ready)
    plc.trigger()
    trigger_time = time.monotonic()
    assert linked_station.requested_parts.get(timeout=TIMEOUT_SECONDS).trigger_time <= trigger_time


def test_heartbeat_fits_a_signed_16_bit_integer(linked_station, plc, monkeypatch):
    monkeypatch.setattr(modbus, "HEARTBEAT_INTERVAL_SECONDS", 1e-8)
    heartbeats = set()
    wait_until(lambda: heartbeats.add(plc.registers[registers.HEARTBEAT]) or len(heartbeats) > 20)
    assert max(heartbeats) < 2**15


def test_top_class_is_that_of_the_highest_score(linked_station, plc):
    part, frame = linked_station.trigger_part(), make_defective_frame()
    frame[16:, 48:] = 10  # a blot, which scores less than the speck
    plc.is_running = False
    linked_station.station.push(frame, part)
    wait_until(lambda: plc.registers[registers.VERDICT])
    assert (plc.registers[registers.DETECTIONS], plc.registers[registers.TOP_CLASS]) == (2, 1)
