"""Engine selection never uses a plugin engine that is slower or incorrect."""

import time
from functools import partial

import pytest

from flawline.backends.engine_selection import select_backend
from flawline.errors import BackendError, ModelError, ParityError
from flawline.inference.parity import check_parity
from flawline_kernels.cache import CacheEntry
from support.stub_engine import StubEngine, compute_stub_logits, make_stub_manifest, record_stub_golden

MANIFEST = make_stub_manifest()
PARITY_CHECK = partial(check_parity, golden=record_stub_golden(MANIFEST), manifest=MANIFEST)


@pytest.fixture
def engine_selector(device, tmp_path, monkeypatch):
    """A function that returns the selected engine's name and the number of engines loaded.

    Each of its arguments is an engine's latency in seconds on a fake clock, or the name of a failure mode.
    """
    clock, loaded_engines = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def load_engine(name, behavior):
        if behavior == "unloadable":
            raise ModelError("built for another GPU")
        engine = StubEngine(device, MANIFEST)
        engine.name = name
        if behavior == "incorrect output":
            engine.compute_logits = lambda image: compute_stub_logits(image[:, ::-1])
        elif behavior == "crashes":
            engine.before_run = device.trigger_fault
        elif behavior == "missing from graph":
            engine.before_enqueue = lambda stream: device.is_capturing
        else:
            engine.before_run = lambda: clock.append(clock.pop() + behavior)
        loaded_engines.append(engine)
        return engine

    def select_engine(native_behavior, plugin_behavior):
        loaded_engines.clear()
        engine_loaders = {
            "native": partial(load_engine, "native", native_behavior),
            "plugins": partial(load_engine, "plugins", plugin_behavior),
        }
        try:
            backend = select_backend(
                engine_loaders, MANIFEST, PARITY_CHECK, depth=2, cache_entry=CacheEntry("engine-choices", [tmp_path])
            )
            open_engine_names = [engine.name for engine in loaded_engines if not engine.closed]
            backend.close()
        finally:
            assert all(engine.closed for engine in loaded_engines)
        assert [backend.name.split()[-1]] == open_engine_names
        return open_engine_names[0], len(loaded_engines)

    return select_engine


@pytest.mark.parametrize(("latencies", "expected_name"), [((0.02, 0.03), "native"), ((0.03, 0.02), "plugins")])
def test_fastest_engine_is_logged_and_cached(engine_selector, caplog, latencies, expected_name):
    assert engine_selector(*latencies) == (expected_name, 2)
    assert f"{expected_name}: 20.00 ms per frame, versus 30.00 ms" in caplog.text
    assert engine_selector(*reversed(latencies)) == (expected_name, 1)


@pytest.mark.parametrize("failure_mode", ["incorrect output", "unloadable", "missing from graph"])
def test_failing_engine_is_skipped_even_if_it_is_the_cached_selection(engine_selector, caplog, failure_mode):
    assert engine_selector(0.03, 0.02)[0] == "plugins"
    assert engine_selector(0.03, failure_mode)[0] == "native"
    assert "skipped an engine" in caplog.text


def test_raises_parity_error_if_no_engine_passes(engine_selector):
    with pytest.raises(ParityError, match="parity check"):
        engine_selector("incorrect output", "incorrect output")


def test_engine_that_crashes_the_gpu_is_skipped_after_a_restart(device, engine_selector):
    with pytest.raises(BackendError, match="restart the process, which will skip that engine"):
        engine_selector(0.03, "crashes")
    device.fault_status = 0
    assert engine_selector(0.03, "crashes") == ("native", 1)
