"""Selects the fastest engine of a bundle that passes the parity check, and caches the selection for later loads."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from flawline.backends.cuda.backend import GpuBackend
from flawline.backends.cuda.devices import get_gpu_info
from flawline.backends.cuda.engine import Engine
from flawline.bundles.bundle import Bundle
from flawline.errors import BackendError, FlawlineError, ModelError
from flawline.imaging.frames import Frame
from flawline.imaging.pixel_formats import PixelFormat
from flawline.imaging.windows import Window
from flawline.inference.backend import Backend, Job
from flawline.manifest import Manifest
from flawline_kernels.cache import CacheEntry

ParityCheck = Callable[[Backend], object]

_TIMING_SECONDS = 0.5
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_logger = logging.getLogger("flawline")


def open_gpu_backend(bundle: Bundle, parity_check: ParityCheck, device_index: int, depth: int) -> GpuBackend:
    if not bundle.engines:
        raise ModelError("the bundle has no TensorRT engine", path=bundle.path, hint="run `flawline build`")
    from flawline.backends.tensorrt.engine import load_engine

    records = sorted(bundle.engines, key=lambda record: record.plugin_layers)
    engine_loaders = {record.file: partial(load_engine, bundle, record) for record in records}
    return select_backend(
        engine_loaders, bundle.manifest, parity_check, device_index, depth, _get_selection_entry(bundle, device_index)
    )


def select_backend(
    engine_loaders: Mapping[str, Callable[[], Engine]],
    manifest: Manifest,
    parity_check: ParityCheck,
    device_index: int = 0,
    depth: int = 3,
    cache_entry: CacheEntry | None = None,
) -> GpuBackend:
    """Return a backend for the fastest engine that passes `parity_check`, and store its key in `cache_entry`.

    `engine_loaders` must list the engine that is least likely to crash first. A cached selection skips the timing,
    but never the parity check.
    """

    def open_verified_backend(key: str) -> GpuBackend:
        backend = GpuBackend(engine_loaders[key], manifest, device_index, depth)
        try:
            parity_check(backend)
        except BaseException:
            backend.close()
            raise
        return backend

    backends: dict[str, GpuBackend] = {}
    errors: list[FlawlineError] = []
    cached_key = cache_entry and (cache_entry.read_bytes() or b"").decode()
    try:
        for key in sorted(engine_loaders, key=lambda key: key != cached_key):
            try:
                backends[key] = open_verified_backend(key)
            except (ModelError, BackendError) as error:
                errors.append(error)
                continue
            if key == cached_key:
                _logger.info("using %s (cached selection)", backends[key].name)
                return backends.pop(key)
        if not backends:
            raise errors[0]
        selected_key, timing_summary = _find_fastest_backend(backends, manifest)
        if cache_entry:
            cache_entry.write_bytes(selected_key.encode())
        for engine_error in errors:
            _logger.warning("skipped an engine: %s", engine_error)
        if any(isinstance(engine_error, BackendError) for engine_error in errors):
            _check_context_usable(backends[selected_key], parity_check)
        # WARNING is visible at the default log level. With a single engine there is no selection to report.
        log_level = logging.WARNING if len(engine_loaders) > 1 else logging.INFO
        _logger.log(log_level, "using %s%s", backends[selected_key].name, timing_summary)
        return backends.pop(selected_key)
    finally:
        for unselected_backend in reversed(backends.values()):
            unselected_backend.close()


def measure_latencies(backends: Sequence[Backend], manifest: Manifest) -> list[float]:
    """Return each backend's median latency in seconds. Runs are interleaved, so GPU clock ramp-up adds no bias."""
    size, pixel_format = manifest.input_size, PixelFormat("mono", manifest.bit_depth)
    pixels = np.random.default_rng(0).integers(0, pixel_format.full_scale, size[::-1], pixel_format.dtype)
    jobs = [Job(1, Frame(pixels, size, pixel_format), [Window.from_full_frame(size, size)])]
    timings: list[list[float]] = [[] for _ in backends]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for backend, durations in zip(backends, timings, strict=True):
            start_time = time.perf_counter()
            backend.start_jobs(0, jobs)
            backend.finish_jobs(0)
            durations.append(time.perf_counter() - start_time)
    return [statistics.median(durations) for durations in timings]


def _find_fastest_backend(backends: Mapping[str, GpuBackend], manifest: Manifest) -> tuple[str, str]:
    """Return the fastest backend's key, and the latencies as a suffix for the log message."""
    if len(backends) == 1:
        return next(iter(backends)), ""
    latencies = measure_latencies(list(backends.values()), manifest)
    (min_latency, fastest_key), *slower_timings = sorted(zip(latencies, backends, strict=True))
    comparison = ", ".join(f"{latency * 1e3:.2f} ms for {key}" for latency, key in slower_timings)
    return fastest_key, f": {min_latency * 1e3:.2f} ms per frame, versus {comparison}"


def _check_context_usable(backend: GpuBackend, parity_check: ParityCheck) -> None:
    """Repeat the parity check, since a crash in another engine invalidates the entire CUDA context."""
    try:
        parity_check(backend)
    except BackendError as error:
        raise BackendError(
            f"an engine crashed the CUDA context ({error})", hint="restart the process, which will skip that engine"
        ) from error


def _get_selection_entry(bundle: Bundle, device_index: int) -> CacheEntry | None:
    """File names suffice in the key, since an engine's file name contains its checksum."""
    if len(bundle.engines) == 1:
        return None
    key = [bundle.checksum, get_gpu_info(device_index).name, *(record.file for record in bundle.engines)]
    return CacheEntry("engine-choices", key, packages=["flawline_kernels", "flawline"])
