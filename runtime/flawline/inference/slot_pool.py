"""Allocation of a backend's slots to threads."""

import threading


class SlotPool:
    """A thread-safe pool of the slot indices 0 to `slot_count - 1`. The last slot released is the next acquired."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._free_slots = list(reversed(range(slot_count)))
        self._closed = False
        self._lock = threading.RLock()  # entered directly, which saves two Python calls over entering the condition
        self._state_changed = threading.Condition(self._lock)

    def acquire_slot(self) -> int | None:
        """Block until a slot is free and return its index, or return None once the pool is closed."""
        with self._lock:
            while not (self._free_slots or self._closed):
                self._state_changed.wait()
            return None if self._closed else self._free_slots.pop()

    def release_slot(self, slot: int) -> None:
        with self._lock:
            self._free_slots.append(slot)
            self._state_changed.notify_all()

    def close(self) -> None:
        """Make blocked and future `acquire_slot` calls return None. Acquired slots can still be released."""
        with self._lock:
            self._closed = True
            self._state_changed.notify_all()

    def wait_until_idle(self) -> None:
        with self._lock:
            self._state_changed.wait_for(lambda: len(self._free_slots) == self._slot_count)
