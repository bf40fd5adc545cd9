"""The `Detector`, which returns one verdict for each frame."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from flawline.backends.factory import open_backend, parse_device
from flawline.errors import BackendError, ConfigError, FlawlineError
from flawline.imaging.frames import CorruptFrameError, check_frame
from flawline.imaging.pixel_formats import PixelFormat
from flawline.imaging.windows import Fit, check_fit, plan_windows
from flawline.inference.backend import Backend, Job
from flawline.inference.frame_checks import build_result
from flawline.inference.slot_pool import SlotPool
from flawline.inference.streaming import is_materialized, stream_results
from flawline.loading import ModelSource, open_model
from flawline.manifest import Manifest
from flawline.result import Result
from flawline.tasks.detection.rules import RuleEvaluator, RulesSource

_log = logging.getLogger("flawline")
_MAX_SEQUENCE = 2**31 - 1
_thread_state = threading.local()  # `runs_callbacks` is set on every detector's callback thread


class _LoadedModel(NamedTuple):
    backend: Backend
    manifest: Manifest
    checksum: str


class Detector:
    """Inspects frames, and returns one verdict for each.

    The constructor returns once the backend has passed the parity check and is warmed up. All methods are thread-safe.
    If the backend fails, the frames in flight get the verdict `fault`, and later calls raise `BackendError`.

    Args:
        model: A bundle or its directory, a bundled model's name, a checkpoint or an Ultralytics ONNX file.
        device: "cpu", "cuda", "cuda:N", or "auto", which selects the GPU if there is one and the bundle has an engine.
        fit: "tile" or "resize", for frames larger than the network input. None selects the mode used in training.
        rules: Verdict rules, as a TOML file's path, a dict or `Rules`. With None, any detection rejects the part.
        golden: For an ONNX file only, a directory of typical good and defective images for the parity check.
        threads: The maximum thread count of the CPU backend. None uses every core.

    Attributes:
        classes: The class names, indexed by `Result.class_ids`.
        backend: The name of the backend in use.
        depth: The maximum number of calls in flight.
        failure: The error message once the backend has failed, otherwise None.
        manifest: The model's metadata.
        checksum: The SHA-256 digest of the model file.

    Raises:
        ConfigError: An argument or the rules are invalid.
        ModelError: The model can't be loaded.
        ParityError: The backend's outputs on the golden frames differ from the reference.
        BackendError: The device is unavailable, or fails.
    """

    def __init__(
        self,
        model: ModelSource | _LoadedModel,
        device: str = "auto",
        *,
        fit: Fit | None = None,
        rules: RulesSource = None,
        golden: str | os.PathLike[str] | None = None,
        threads: int | None = None,
    ) -> None:
        parse_device(device)
        check_fit(fit)
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise ConfigError(f"threads must be a positive integer, got {threads!r}")
        source = model if isinstance(model, _LoadedModel) else open_model(model, golden)
        self.manifest, self.checksum = source.manifest, source.checksum
        self.classes = list(self.manifest.classes)
        # Validated first, so that invalid rules open no backend.
        self._evaluate_rules = RuleEvaluator(rules, self.manifest.classes)
        self._backend = source.backend if isinstance(source, _LoadedModel) else open_backend(source, device, threads)
        self.backend, self.depth = self._backend.name, self._backend.depth
        self.failure: str | None = None
        self._plan_windows = lru_cache(64)(partial(plan_windows, manifest=self.manifest, fit=fit))
        self._sequences = itertools.count()
        self._slot_pool = SlotPool(self.depth)
        self._state_lock = threading.RLock()
        self._closed = self._backend_closed = False
        self._finish_executor = ThreadPoolExecutor(1, "flawline-finish")
        # Callbacks have their own thread, because they may call `submit` or `close`.
        self._callback_executor = ThreadPoolExecutor(
            1, "flawline-notify", initializer=partial(setattr, _thread_state, "runs_callbacks", True)
        )

    @classmethod
    def from_backend(
        cls,
        backend: Backend,
        manifest: Manifest,
        *,
        fit: Fit | None = None,
        rules: RulesSource = None,
        checksum: str = "",
    ) -> Self:
        """Create a detector that owns `backend`, which the caller has opened and verified with `check_parity`."""
        return cls(_LoadedModel(backend, manifest, checksum), fit=fit, rules=rules)

    def __call__(self, frame: Any) -> Result:
        """Inspect one frame, and block until its result is ready.

        Args:
            frame: A host or GPU array of shape (H, W), or (H, W, C) with 1, 3 (BGR) or 4 (BGRA) channels, or a
                `RawFrame`. An array is uint8 for an 8-bit model and otherwise uint16; a host array may also contain
                floats from 0 to 1.

        Returns:
            The result. Its verdict is `fault` if the frame's content can't be inspected, or the backend fails.

        Raises:
            FrameError: The frame's type, shape, dtype or size is not supported.
            BackendError: The backend has already failed.
            ConfigError: The detector is closed.
        """
        return self._start_jobs([self._create_job(frame)])()[0]

    def submit(self, frame: Any) -> Future[Result]:
        """Start inspecting a frame. Blocks while `depth` frames are in flight.

        Args:
            frame: As for `__call__`. An ordinary host array may be overwritten on return. A GPU array, or an array
                from `lend`, is read until the future is done.

        Returns:
            A future for the result. Futures complete in submission order, and can't be cancelled.

        Raises:
            FlawlineError: As for `__call__`.
        """
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        finish_jobs = self._start_jobs([self._create_job(frame)])

        def complete_future() -> None:
            try:
                set_outcome = partial(future.set_result, finish_jobs()[0])
            except Exception as error:
                set_outcome = partial(future.set_exception, error)
            _submit_task(self._callback_executor, set_outcome)

        _submit_task(self._finish_executor, complete_future)
        return future

    def stream(self, frames: Iterable[Any]) -> Iterator[Result]:
        """Inspect frames, with up to `depth` in flight. No result is delayed by waiting for a later frame.

        Args:
            frames: Frames as for `__call__`. An iterator of host frames is read on another thread. An iterator of GPU
                arrays is read on the calling thread, with one frame in flight.

        Returns:
            An iterator of one result for each frame, in order.

        Raises:
            FlawlineError: As for `__call__`, during iteration, after the results of the preceding frames.
        """
        return stream_results(
            frames,
            lambda frame: _submit_task(self._finish_executor, self._start_jobs([self._create_job(frame)])),
            self.depth,
        )

    def batch(self, frames: Iterable[Any]) -> list[Result]:
        """Inspect frames in as few forward passes as the engine's batch size allows.

        Args:
            frames: A sequence or array of frames as for `__call__`. Any other iterable is passed to `stream`.

        Returns:
            One result for each frame, in order.

        Raises:
            FlawlineError: As for `__call__`.
        """
        if not is_materialized(frames):
            return list(self.stream(frames))
        futures: list[Future[list[Result]]] = []
        for items in itertools.batched([self._create_job(frame) for frame in frames], self._backend.max_batch_size):
            try:
                finish_jobs = self._start_jobs(items)
            except BackendError:
                finish_jobs = partial(self._build_faults, items)
            futures.append(_submit_task(self._finish_executor, finish_jobs))
        return [result for future in futures for result in future.result()]

    def lend(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> np.ndarray:
        """Allocate a host array for a camera to write into.

        Args:
            shape: The array's shape, usually (H, W) or (H, W, C).
            dtype: The element type. The default is uint8 for an 8-bit model, and otherwise uint16.

        Returns:
            The array. On a GPU backend it is in pinned memory, and is read with no staging copy.

        Raises:
            BackendError: The backend has failed.
            ConfigError: The detector is closed.
        """
        self._check_open()
        return self._backend.allocate_host_array(
            tuple(shape), PixelFormat("mono", self.manifest.bit_depth).dtype if dtype is None else np.dtype(dtype)
        )

    def close(self) -> None:
        """Wait for the frames in flight, and release the backend. Calling it again has no effect."""
        self._closed = True
        self._slot_pool.close()
        self._slot_pool.wait_until_idle()
        with self._state_lock:
            if self._backend_closed:
                return
            self._backend_closed = True
            self._backend.close()
        self._finish_executor.shutdown()
        self._callback_executor.shutdown(wait=not hasattr(_thread_state, "runs_callbacks"))  # or it would join itself

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_job(self, raw_input: Any) -> Job | Result:
        """Validate a frame and return its job, or a fault if it can't be inspected."""
        self._check_open()
        try:
            frame = check_frame(raw_input, self.manifest, self._backend.wrap_gpu_array)
        except CorruptFrameError as error:
            return Result.create_fault(str(error))
        except BackendError as error:
            self._record_failure(error)
            return Result.create_fault(f"{self.failure}")
        return Job(next(self._sequences) % _MAX_SEQUENCE + 1, frame, self._plan_windows(frame.size))

    def _start_jobs(self, items: Sequence[Job | Result]) -> Callable[[], list[Result]]:
        """Acquire a slot and start the jobs. Call the returned function exactly once, to wait and release the slot."""
        jobs = [item for item in items if isinstance(item, Job)]
        if not jobs:
            return partial(self._build_faults, items)
        if (slot := self._slot_pool.acquire_slot()) is None:
            raise self._build_unavailable_error()
        try:
            self._backend.start_jobs(slot, jobs)
        except BackendError as error:
            self._record_failure(error)
            self._slot_pool.release_slot(slot)
            return partial(self._build_faults, items)
        except BaseException:
            self._slot_pool.release_slot(slot)
            raise
        return partial(self._finish_jobs, slot, items, jobs)

    def _finish_jobs(self, slot: int, items: Sequence[Job | Result], jobs: Sequence[Job]) -> list[Result]:
        try:
            outputs = self._backend.finish_jobs(slot)
            actual, expected = [output.sequence for output in outputs], [job.sequence for job in jobs]
            if actual != expected:
                raise BackendError(f"output of a previous frame: sequence numbers {actual}, expected {expected}")
        except Exception as error:
            self._record_failure(error)  # before the release, so that no other thread acquires the failed slot
        finally:
            self._slot_pool.release_slot(slot)
        if self.failure:
            return self._build_faults(items)
        remaining_outputs = iter(outputs)
        return [
            build_result(item, next(remaining_outputs), self.manifest, self._evaluate_rules)
            if isinstance(item, Job)
            else item
            for item in items
        ]

    def _record_failure(self, error: Exception) -> None:
        with self._state_lock:
            if self.failure is None:
                self.failure = f"{self.backend} failed: {error}"
                self._slot_pool.close()
                _log.error("%s", self.failure)

    def _build_faults(self, items: Sequence[Job | Result]) -> list[Result]:
        return [Result.create_fault(self.failure or "") if isinstance(item, Job) else item for item in items]

    def _check_open(self) -> None:
        if self._closed or self.failure:
            raise self._build_unavailable_error()

    def _build_unavailable_error(self) -> FlawlineError:
        if self._closed:
            return ConfigError("the detector is closed", hint="create a new Detector")
        return BackendError(f"{self.failure}", hint="the detector accepts no more frames, so restart the process")


def _submit_task(executor: ThreadPoolExecutor, task: Callable[[], Any]) -> Future[Any]:
    """Submit `task`, or run it on this thread if `close` or interpreter exit has just shut `executor` down."""
    try:
        return executor.submit(task)
    except RuntimeError:
        future: Future[Any] = Future()
        future.set_result(task())
        return future
