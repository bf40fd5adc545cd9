import contextlib
import json
import queue
import threading

import pytest
from simulated_plc import SimulatedPlc

from flawline.backends.cpu.backend import CpuBackend
from flawline.line import Station
from flawline.line.core.workers import DetectorWorkerPool
from support.line_helpers import LONG_TIMEOUT_MS, TIMEOUT_SECONDS, LineProcess, write_speck_bundle


@pytest.fixture(scope="session")
def speck_bundle(get_or_build_fixture):
    return get_or_build_fixture("speck-bundle", write_speck_bundle)


@pytest.fixture(scope="session")
def lenient_bundle(get_or_build_fixture):
    """Passes a speck of level 210, which `speck_bundle` rejects."""
    return get_or_build_fixture("lenient-bundle", lambda path: write_speck_bundle(path, speck_gain=4.0))


@pytest.fixture
def exit_stack():
    """Exits its contexts at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield stack


class VerdictQueue(queue.Queue):
    def pop_next(self):
        return self.get(timeout=TIMEOUT_SECONDS)

    def pop_all(self):
        return [self.get() for _ in range(self.qsize())]


@pytest.fixture
def verdict_queue():
    return VerdictQueue()


@pytest.fixture
def station_factory(speck_bundle, verdict_queue, exit_stack):
    """The default deadline is too long to expire during a test."""

    def create_station(on_verdict=verdict_queue.put, **settings):
        return exit_stack.enter_context(
            Station(speck_bundle, on_verdict, **{"device": "cpu", "deadline_ms": LONG_TIMEOUT_MS} | settings)
        )

    return create_station


@pytest.fixture
def station(station_factory):
    return station_factory(queue_size=1000)


class BackendInterceptor:
    """Blocks or modifies the real backend's outputs."""

    def __init__(self):
        self._blocked_frames = threading.Semaphore(0)
        self.transform_outputs = lambda outputs: outputs
        self._resumed = threading.Event()
        self._resumed.set()
        self.worker_threads = set()

    def pause_results(self):
        self._resumed.clear()

    def resume_results(self):
        self._resumed.set()

    def wait_for_blocked_frames(self, frame_count=1):
        assert all(self._blocked_frames.acquire(timeout=TIMEOUT_SECONDS) for _ in range(frame_count))

    def intercept_outputs(self, outputs):
        if not self._resumed.is_set() and threading.current_thread() in self.worker_threads:  # not the parity check
            self._blocked_frames.release()
            self._resumed.wait(TIMEOUT_SECONDS)
        return self.transform_outputs(outputs)


@pytest.fixture
def backend_interceptor(monkeypatch, exit_stack):
    interceptor, finish, inspect_frame = BackendInterceptor(), CpuBackend.finish_jobs, DetectorWorkerPool._inspect_frame

    def register_and_inspect_frame(*arguments):
        interceptor.worker_threads.add(threading.current_thread())
        inspect_frame(*arguments)

    monkeypatch.setattr(DetectorWorkerPool, "_inspect_frame", register_and_inspect_frame)
    monkeypatch.setattr(
        CpuBackend, "finish_jobs", lambda backend, slot: interceptor.intercept_outputs(finish(backend, slot))
    )
    yield interceptor
    interceptor.resume_results()


@pytest.fixture
def plc(exit_stack):
    return exit_stack.enter_context(contextlib.closing(SimulatedPlc()))


@pytest.fixture
def config_writer(tmp_path, speck_bundle):
    (tmp_path / "incoming").mkdir()

    def write_config(tables="[folder]\npath = 'incoming'\nsettle_ms = 1", model=speck_bundle):
        path = tmp_path / "line.toml"
        path.write_text(
            f"model = {json.dumps(str(model))}\ndevice = 'cpu'\ndeadline_ms = {LONG_TIMEOUT_MS}\n{tables}\n"
        )
        return path

    return write_config


@pytest.fixture
def line_launcher():
    processes = []

    def start_line(config_path, prelude=""):
        processes.append(LineProcess(config_path, prelude))
        return processes[-1]

    yield start_line
    for line in processes:
        line.process.kill()
        line.wait_for_exit()
