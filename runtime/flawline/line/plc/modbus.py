"""The link to a PLC: a Modbus TCP client that polls one block of holding registers. See docs/line.md for the map."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from flawline.errors import ConfigError, require_extra
from flawline.line.config import ModbusSettings
from flawline.line.core.id_sequence import MAX_REGISTER_VALUE
from flawline.line.core.part import Cause, Part
from flawline.line.monitoring.alarms import Alarm
from flawline.line.plc.outbox import Outbox, OutboxEntry
from flawline.line.station import Station
from flawline.result import Verdict

with require_extra("line"):
    from pymodbus import ModbusException
    from pymodbus.client import AsyncModbusTcpClient
    from pymodbus.pdu import ModbusPdu

VERDICT_CODES = {Verdict.PASS: 1, Verdict.REJECT: 2, Verdict.FAULT: 3}
HEARTBEAT_INTERVAL_SECONDS = 0.1
RETRY_INTERVAL_SECONDS = 0.25
MAX_INT16 = 32767  # the station's counters fit a PLC's INT


class PlcRegisters(NamedTuple):
    """Written by the PLC, from the block's first address."""

    session_echo: int = 0
    trigger: int = 0
    acknowledge: int = 0
    spare: int = 0


class StationRegisters(NamedTuple):
    """Written by the station, in one request, at the addresses after the PLC's registers."""

    session: int = 0
    ready: int = 0
    heartbeat: int = 0
    alarms: int = 0
    part: int = 0
    verdict: int = 0
    cause: int = 0
    detections: int = 0
    top_class: int = 0
    result_number: int = 0


STATION_OFFSET = len(PlcRegisters())
BLOCK_LENGTH = STATION_OFFSET + len(StationRegisters())


class _SessionLostError(Exception):
    pass


class ModbusLink:
    """Forwards the PLC's triggers to `station`, and writes the verdicts from its `Outbox` sink to the PLC.

    `on_trigger(part)` requests the part's frame, and must not block. Results belong to a session, which ends with the
    connection or when the PLC stops echoing the session number. No result is carried into the next session, so a
    restarted PLC never reads a stale pass.
    """

    def __init__(self, station: Station, settings: ModbusSettings, on_trigger: Callable[[Part], object]) -> None:
        if (station.settings.first_id, station.settings.last_id) != (1, MAX_REGISTER_VALUE):
            raise ConfigError(f"ModbusLink requires a station with first_id=1 and last_id={MAX_REGISTER_VALUE}")
        if not isinstance(station.sink, Outbox):
            raise ConfigError(f"the station's sink is {station.sink!r}", hint="pass sink=Outbox(...) to Station")
        self._station = station
        self._settings = settings
        self._on_trigger = on_trigger
        self._outbox = station.sink
        self._written_registers = StationRegisters()
        self._closing = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._wake_event = asyncio.Event()
        station.alarms.set_alarm(Alarm.PLC, f"connecting to {settings.host}:{settings.port}", quiet=True)
        self._thread = threading.Thread(target=self._run_loop, name="flawline-modbus", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Drain the station, send the last results to the PLC, and clear the registers."""
        self._station.drain_parts()
        self._closing.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._wake_event.set)

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            while not self._closing.is_set():
                try:
                    self._loop.run_until_complete(self._run_connection())
                except Exception as error:
                    self._station.alarms.set_alarm(Alarm.PLC, f"{self._settings.host}:{self._settings.port}: {error}")
                    self._station.fault_undecided_parts(Cause.PLC_LINK, "the link to the PLC was lost")
                    self._closing.wait(RETRY_INTERVAL_SECONDS)

    async def _run_connection(self) -> None:
        session_task: asyncio.Task[None] | None = None

        def handle_connection_change(is_connected: bool) -> None:
            if session_task and not is_connected:  # otherwise a pending request would block until its timeout
                session_task.cancel()

        client = AsyncModbusTcpClient(
            self._settings.host,
            port=self._settings.port,
            timeout=self._settings.timeout,
            retries=0,
            reconnect_delay=0,  # automatic reconnection would hide a PLC restart
            trace_connect=handle_connection_change,
        )
        try:
            if not await client.connect():
                raise _SessionLostError("no connection; check the PLC, modbus.host and modbus.port")
            session_task = asyncio.create_task(self._serve_session(client))
            try:
                await session_task
            except asyncio.CancelledError:
                raise _SessionLostError("the PLC closed the connection") from None
            finally:
                self._outbox.close_session()
                with contextlib.suppress(_SessionLostError, ModbusException):
                    await self._write_registers(
                        client, StationRegisters(result_number=self._written_registers.result_number)
                    )
        finally:
            client.close()
            await asyncio.sleep(0)  # lets the socket close

    async def _open_session(self, client: AsyncModbusTcpClient) -> PlcRegisters | None:
        """Write a new session number until the PLC echoes it. Return None if the link is closed first."""
        plc_registers = await self._read_registers(client)
        previous_sessions = (plc_registers.session_echo, self._written_registers.session)
        session = next(
            number for number in random.SystemRandom().sample(range(1, MAX_INT16), 3) if number not in previous_sessions
        )
        start_time = time.monotonic()
        while plc_registers.session_echo != session:
            if self._closing.is_set():
                return None
            quiet = time.monotonic() - start_time < self._settings.timeout
            self._station.alarms.set_alarm(Alarm.PLC, "the PLC has not echoed the session number", quiet=quiet)
            # Written every time, since a PLC that is starting up may clear it.
            self._written_registers = StationRegisters()
            await self._write_registers(
                client, self._fill_status(StationRegisters(session, result_number=plc_registers.acknowledge), False)
            )
            await self._wait_for_next_poll()
            plc_registers = await self._read_registers(client)
        self._station.alarms.clear_alarm(Alarm.PLC)
        return plc_registers

    async def _serve_session(self, client: AsyncModbusTcpClient) -> None:
        if not (plc_registers := await self._open_session(client)):
            return
        session, read_time = plc_registers.session_echo, time.monotonic()
        if not plc_registers.trigger:  # the PLC counts from 1 again, as after a wrap, and no part was missed
            self._station.resume_sequence(None)
        latest_id = plc_registers.trigger or MAX_REGISTER_VALUE
        outbox = self._outbox
        outbox.open_session(
            self._station.resume_sequence(latest_id, "the part was triggered while the PLC link was down"),
            self._wake_loop,
        )

        empty_registers = StationRegisters(session, result_number=plc_registers.acknowledge)
        close_time = 0.0
        while True:
            if outbox.advance_queue(plc_registers.acknowledge == empty_registers.result_number):
                empty_registers = empty_registers._replace(result_number=plc_registers.acknowledge % MAX_INT16 + 1)
            now, entry = time.monotonic(), outbox.current_entry
            if entry and now - outbox.offer_time > self._settings.timeout:
                raise _SessionLostError(f"part {entry.part.id} was not acknowledged within modbus.timeout_ms")
            if self._closing.is_set():
                close_time = close_time or now
                if not (self._station.open_part_count or outbox) or now - close_time > self._settings.timeout:
                    return
            registers = (
                self._fill_result(empty_registers, entry) if entry and not outbox.is_withdrawn else empty_registers
            )
            await self._write_registers(client, self._fill_status(registers, self._station.ready))
            await self._wait_for_next_poll()

            # A trigger may have occurred at any time since the previous read, so its deadline starts there.
            previous_read_time, read_time, previous_trigger = read_time, time.monotonic(), plc_registers.trigger
            plc_registers = await self._read_registers(client)
            if plc_registers.session_echo != session or (previous_trigger and not plc_registers.trigger):
                raise _SessionLostError("the PLC has restarted")
            if plc_registers.trigger != previous_trigger:
                self._trigger_part(plc_registers.trigger, previous_read_time)

    def _trigger_part(self, part_id: int, trigger_time: float) -> None:
        part = self._station.trigger(part_id, trigger_time=trigger_time)
        try:
            self._on_trigger(part)
        except Exception as error:
            if not part.is_claimed:
                self._station.fault(f"the frame request failed: {error!r}", part)

    def _fill_status(self, registers: StationRegisters, ready: bool) -> StationRegisters:
        return registers._replace(
            ready=int(ready),
            heartbeat=int(time.monotonic() / HEARTBEAT_INTERVAL_SECONDS) % (MAX_INT16 + 1),
            alarms=sum(1 << alarm for alarm in Alarm if alarm in self._station.alarms),
        )

    def _fill_result(self, registers: StationRegisters, entry: OutboxEntry) -> StationRegisters:
        outcome = entry.outcome
        class_ids = outcome.result.class_ids
        return registers._replace(
            part=entry.part.id,
            verdict=VERDICT_CODES[outcome.result.verdict],
            cause=outcome.cause.code if outcome.cause else 0,
            detections=min(len(class_ids), MAX_REGISTER_VALUE),
            top_class=int(class_ids[0]) + 1 if len(class_ids) else 0,
        )

    async def _wait_for_next_poll(self) -> None:
        timer = self._loop.call_later(self._settings.poll_ms / 1000, self._wake_event.set)
        await self._wake_event.wait()
        self._wake_event.clear()
        timer.cancel()

    async def _read_registers(self, client: AsyncModbusTcpClient) -> PlcRegisters:
        address, unit = self._settings.address, self._settings.unit
        registers = self._parse_response(
            await client.read_holding_registers(address, count=STATION_OFFSET, device_id=unit)
        )
        if len(registers) != STATION_OFFSET:
            raise _SessionLostError(f"the PLC sent {len(registers)} registers, expected {STATION_OFFSET}")
        return PlcRegisters(*registers)

    async def _write_registers(self, client: AsyncModbusTcpClient, registers: StationRegisters) -> None:
        if registers != self._written_registers:
            address = self._settings.address + STATION_OFFSET
            self._parse_response(await client.write_registers(address, list(registers), device_id=self._settings.unit))
            self._written_registers = registers

    def _parse_response(self, response: ModbusPdu) -> list[int]:
        if response.isError():
            raise _SessionLostError(
                f"the PLC returned a Modbus exception; it must provide {BLOCK_LENGTH} holding registers "
                f"from modbus.address {self._settings.address}, on modbus.unit {self._settings.unit}"
            )
        return list(response.registers)
