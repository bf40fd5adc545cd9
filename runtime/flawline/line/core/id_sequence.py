"""Tracks the line's part ids, to detect missed triggers."""

MAX_ID_GAP = 1000
MAX_PART_ID = 2**63 - 1  # SQLite's maximum integer
MAX_REGISTER_VALUE = 65535


class IdSequence:
    """Ids increment from `first_id`, and wrap after `last_id`. If that is None, wrapping after 65535 is optional."""

    def __init__(self, first_id: int, last_id: int | None) -> None:
        self.valid_ids = range(first_id, (last_id or MAX_PART_ID) + 1)
        self._cycles = [self.valid_ids] if last_id else [self.valid_ids, range(first_id, MAX_REGISTER_VALUE + 1)]
        self.reset_position()

    def reset_position(self, latest_id: int | None = None) -> None:
        self.latest_id = latest_id
        self._outlier_id: int | None = None

    def get_next_id(self) -> int:
        if self.latest_id is None:
            return max(self.valid_ids.start, 1)
        return self.latest_id + 1 if self.latest_id + 1 in self.valid_ids else self.valid_ids.start

    def is_ahead(self, part_id: int) -> bool:
        return self.latest_id is not None and self._list_ids_between(self.latest_id, part_id) is not None

    def advance_to_id(self, part_id: int) -> list[int] | None:
        """Return the ids skipped before `part_id`, or None if it is out of sequence.

        One outlier doesn't advance the sequence. If its successor comes next, the line's counter was reset.
        """
        skipped_ids = [] if self.latest_id is None else self._list_ids_between(self.latest_id, part_id)
        outlier_id = self._outlier_id
        if skipped_ids is None and outlier_id is not None and self._list_ids_between(outlier_id, part_id) == []:
            skipped_ids = []  # allowing a gap here would fault ids that already have verdicts
        if skipped_ids is None:
            self._outlier_id = part_id
        else:
            self.reset_position(part_id)
        return skipped_ids

    def _list_ids_between(self, start_id: int, end_id: int) -> list[int] | None:
        for cycle in self._cycles:
            if start_id in cycle and end_id in cycle:
                period = cycle.stop - cycle.start
                step = (end_id - start_id) % period
                # On a short cycle, a large forward step is more likely a small backward step.
                if 0 < step <= min(MAX_ID_GAP + 1, period // 2):
                    return [cycle.start + (start_id - cycle.start + offset) % period for offset in range(1, step)]
        return None
