"""Streaming inference: several frames are in flight, and no result waits for a later frame to arrive."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from typing import Any

import numpy as np

from flawline.imaging.frames import is_gpu_array
from flawline.imaging.pixel_formats import RawFrame
from flawline.result import Result

ResultsFuture = Future[list[Result]]
SubmitFunction = Callable[[Any], ResultsFuture]

_JOIN_TIMEOUT_SECONDS = 0.5  # enough for a busy reader thread; one that is blocked on its source exits later


def is_materialized(frames: Iterable[Any]) -> bool:
    """Return True if all `frames` are in memory. An iterator may block, and may reuse one buffer for every frame."""
    return isinstance(frames, Sequence | np.ndarray)


def stream_results(frames: Iterable[Any], submit_frame: SubmitFunction, depth: int) -> Iterator[Result]:
    """Yield the result of each frame in order, with at most `depth` frames in flight."""
    if is_materialized(frames):
        yield from _stream_on_current_thread(frames, submit_frame, depth)
        return
    iterator = iter(frames)
    for first_frame in islice(iterator, 1):
        if is_gpu_array(first_frame.data if isinstance(first_frame, RawFrame) else first_frame):
            # The current CUDA stream and context are thread-local.
            yield from _stream_on_current_thread(chain([first_frame], iterator), submit_frame, 1)
        else:
            yield from _stream_with_prefetch(chain([first_frame], iterator), submit_frame, depth)


def _stream_on_current_thread(frames: Iterable[Any], submit_frame: SubmitFunction, depth: int) -> Iterator[Result]:
    pending: deque[ResultsFuture] = deque()
    try:
        for frame in frames:
            pending.append(submit_frame(frame))
            while pending and (len(pending) >= depth or pending[0].done()):
                yield from pending.popleft().result()
    except Exception:
        yield from (future.result()[0] for future in pending)
        raise
    yield from (future.result()[0] for future in pending)


def _stream_with_prefetch(frames: Iterator[Any], submit_frame: SubmitFunction, depth: int) -> Iterator[Result]:
    pending: queue.SimpleQueue[ResultsFuture | BaseException] = queue.SimpleQueue()
    capacity, stop_event = threading.Semaphore(depth), threading.Event()

    def read_frames() -> None:
        try:
            while capacity.acquire() and not stop_event.is_set():
                pending.put(submit_frame(next(frames)))
        except BaseException as error:
            pending.put(error)

    reader_thread = threading.Thread(target=read_frames, name="flawline-stream", daemon=True)
    reader_thread.start()
    try:
        while not isinstance(item := pending.get(), BaseException):
            yield from item.result()
            capacity.release()
        if not isinstance(item, StopIteration):
            raise item
    finally:
        stop_event.set()
        capacity.release()
        reader_thread.join(_JOIN_TIMEOUT_SECONDS)
