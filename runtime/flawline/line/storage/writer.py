"""Runs slow writes, such as disk I/O, on a background thread, so that they can't delay a verdict."""

import threading
import time
from collections import deque
from collections.abc import Callable

FLUSH_INTERVAL_SECONDS = 0.05
RETRY_INTERVAL_SECONDS = 0.5
SLOW_WRITE_SECONDS = 2.0
LOSS_ALARM_SECONDS = 60.0  # long enough for a monitoring system to sample the alarm
CLOSE_TIMEOUT_SECONDS = 10.0


class BackgroundWriter[Item]:
    """Queues items up to a total size of `capacity`, and passes them to `write_batch` in order.

    A batch is retried if `write_batch` raises. An item that exceeds the capacity is dropped, and counted as lost.
    """

    def __init__(self, name: str, write_batch: Callable[[list[Item]], None], capacity: int, batch_size: int) -> None:
        self.lost_count = 0
        self._name = name
        self._write_batch = write_batch
        self._capacity = capacity
        self._batch_size = batch_size
        self._queue: deque[tuple[Item, int]] = deque()
        self._enqueued_size = self._written_size = 0  # each counter has a single writer thread
        self._write_error: str | None = None
        self._last_loss_time = -LOSS_ALARM_SECONDS
        self._write_start_time: float | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=f"flawline-{name}", daemon=True)
        self._thread.start()

    def enqueue_item(self, item: Item, size: int = 1) -> bool:
        """Return False if `item` was dropped. Only one thread may call this."""
        if self._queue and self._enqueued_size - self._written_size + size > self._capacity:
            self.lost_count += 1
            self._last_loss_time = time.monotonic()
            return False
        self._enqueued_size += size
        self._queue.append((item, size))
        return True

    def get_alarm_message(self) -> str | None:
        """Describe a failing or slow write and any recent loss. Return None if there is none."""
        now, start_time = time.monotonic(), self._write_start_time
        has_recent_loss = self.lost_count and now - self._last_loss_time < LOSS_ALARM_SECONDS
        messages = [
            self._write_error and f"cannot write {self._name}: {self._write_error}",
            start_time is not None and now - start_time > SLOW_WRITE_SECONDS and f"writing {self._name} is slow",
            has_recent_loss and f"{self.lost_count} {self._name} were lost in total",
        ]
        return "; ".join(message for message in messages if isinstance(message, str)) or None

    def close(self) -> bool:
        """Write the queued items. Return False if the thread is still blocked in a write."""
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._queue:
            self.lost_count += len(self._queue)
            self._last_loss_time = time.monotonic()
        return not self._thread.is_alive()

    def _run_loop(self) -> None:
        # Polling batches the items, and avoids waking this thread while a verdict is being delivered.
        while not self._closing.wait(RETRY_INTERVAL_SECONDS if self._write_error else FLUSH_INTERVAL_SECONDS):
            self._flush_queue()
        self._flush_queue()

    def _flush_queue(self) -> None:
        while item_count := min(len(self._queue), self._batch_size):
            self._write_start_time = time.monotonic()
            try:
                self._write_batch([self._queue[index][0] for index in range(item_count)])
            except Exception as error:
                self._write_error = str(error) or type(error).__name__
                return
            finally:
                self._write_start_time = None
            self._write_error = None
            self._written_size += sum(self._queue.popleft()[1] for _ in range(item_count))
            if item_count < self._batch_size:
                return
