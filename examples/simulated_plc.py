"""A PLC on loopback: a pymodbus server, and the logic that a real PLC needs for its side of the handshake."""

import asyncio
import queue
import threading
from collections.abc import Coroutine
from typing import Any

from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

SESSION_ECHO, TRIGGER, ACKNOWLEDGE = 0, 1, 2
SESSION, READY, HEARTBEAT, ALARMS, PART, VERDICT, CAUSE, DETECTIONS, TOP_CLASS, RESULT_NUMBER = range(4, 14)
VERDICTS = {1: "pass", 2: "reject", 3: "fault"}


class SimulatedPlc:
    def __init__(self) -> None:
        self.port = 0
        self.registers = [0] * 14
        self.is_running = True  # a stopped PLC still responds to Modbus requests
        self.results: queue.Queue[tuple[int, str, int]] = queue.Queue()  # part, verdict, cause
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.power_on()

    def run_scan_cycle(self) -> None:
        """Run the PLC's program once."""
        registers = self.registers
        if not registers[READY] and not registers[VERDICT]:
            registers[SESSION_ECHO] = registers[SESSION]
        if self.is_linked and registers[VERDICT] and registers[RESULT_NUMBER] != registers[ACKNOWLEDGE]:
            self.results.put((registers[PART], VERDICTS[registers[VERDICT]], registers[CAUSE]))
            registers[ACKNOWLEDGE] = registers[RESULT_NUMBER]

    @property
    def is_linked(self) -> bool:
        return self.registers[SESSION_ECHO] == self.registers[SESSION] != 0

    @property
    def ready(self) -> bool:
        return self.is_linked and self.registers[READY] == 1

    def trigger(self, step: int = 1) -> int:
        """Advance the trigger register, and return the new part id. A `step` of 2 simulates a missed trigger."""
        self.registers[TRIGGER] = (self.registers[TRIGGER] + step - 1) % 65535 + 1
        return self.registers[TRIGGER]

    def power_on(self, retain_memory: bool = False) -> None:
        if not retain_memory:
            self.registers = [0] * 14
        self.registers[SESSION_ECHO] = 0  # on the first scan, even where memory is retentive
        self._run_coroutine(self._start_server())

    def power_off(self) -> None:
        self._run_coroutine(self._server.shutdown())

    def close(self) -> None:
        self.power_off()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start_server(self) -> None:
        block = SimData(0, count=len(self.registers), values=0, datatype=DataType.REGISTERS)
        self._server = ModbusTcpServer(
            SimDevice(1, block, action=self._handle_request), address=("127.0.0.1", self.port)
        )
        await self._server.serve_forever(background=True)
        self.port = self._server.transport.sockets[0].getsockname()[1]

    async def _handle_request(
        self,
        _function_code: int,
        _start_address: int,
        address: int,
        count: int,
        served_registers: list[int],
        written_values: Any,
    ) -> None:
        if written_values:
            self.registers[address : address + count] = written_values
        if self.is_running:
            self.run_scan_cycle()
        served_registers[: len(self.registers)] = self.registers
