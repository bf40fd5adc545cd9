"""Compares the station's verdicts and records with the expected verdicts, independently of the station."""

import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from flawline.line import Cause, Inspection
from flawline.result import Verdict
from flawline_bench.soak.instrumentation import compute_percentiles_ms

_VERDICT_CODES = {verdict: code for code, verdict in enumerate(Verdict)}
_VERDICT_NAMES = [verdict.value for verdict in Verdict]
_ENTRY_DTYPE = np.dtype([("id", "i4"), ("verdict", "i1"), ("cause", "i1"), ("burst", "?"), ("time", "f8")])


class VerdictVerifier:
    """Preallocates its memory, so that the soak test does not count it as a leak."""

    def __init__(self, part_count: int) -> None:
        self.sent_count = self._received_count = 0
        self._sent = np.ones(part_count, _ENTRY_DTYPE)
        self._received = np.ones(2 * part_count, _ENTRY_DTYPE)

    def expect_verdict(self, part_id: int, verdict: Verdict, in_burst: bool = False) -> None:
        """`verdict` is FAULT for a part that cannot be inspected."""
        self._sent[self.sent_count] = part_id, _VERDICT_CODES[verdict], 0, in_burst, time.monotonic()
        self.sent_count += 1

    def record_verdict(self, inspection: Inspection) -> None:
        if self._received_count < len(self._received):
            verdict_code = _VERDICT_CODES[inspection.verdict]
            cause_code = inspection.cause.code if inspection.cause else 0
            self._received[self._received_count] = inspection.part_id, verdict_code, cause_code, False, time.monotonic()
        self._received_count += 1

    def verify_verdicts(self, deadline_seconds: float, database_path: Path) -> dict[str, Any]:
        sent, received = self._sent[: self.sent_count], self._received[: self._received_count]
        sent_ids, received_ids = Counter(sent["id"].tolist()), Counter(received["id"].tolist())
        with closing(sqlite3.connect(database_path)) as connection:
            cursor = connection.execute("SELECT part, verdict FROM parts ORDER BY id")
            rows = [(part_id, _VERDICT_CODES[Verdict(verdict)]) for part_id, verdict in cursor]
        expected_rows = received[["id", "verdict"]].tolist()
        row_mismatch_count = sum(row != expected_row for row, expected_row in zip(rows, expected_rows, strict=False))
        sent, received = sent[: len(received)], received[: len(sent)]
        expected, actual = sent["verdict"], received["verdict"]
        is_pass, is_fault = actual == _VERDICT_CODES[Verdict.PASS], actual == _VERDICT_CODES[Verdict.FAULT]
        is_mismatch = ~is_fault & (actual != expected)
        latency = received["time"] - sent["time"]
        is_inspectable = (expected != _VERDICT_CODES[Verdict.FAULT]) & ~sent["burst"]
        return {
            "errors": {
                "false_passes": int((is_mismatch & is_pass).sum()),
                "false_rejects": int((is_mismatch & ~is_pass).sum()),
                "late_passes": int((is_pass & (latency > deadline_seconds)).sum()),
                "lost": (sent_ids - received_ids).total(),
                "doubled": (received_ids - sent_ids).total(),
                "out_of_order": int((received["id"] != sent["id"]).sum()),
                "records_that_differ": row_mismatch_count + abs(len(rows) - len(expected_rows)),
            },
            "first_wrong": [
                {"index": index, "truth": _VERDICT_NAMES[expected[index]], "verdict": _VERDICT_NAMES[actual[index]]}
                for index in np.flatnonzero(is_mismatch)[:20].tolist()
            ],
            "verdicts": {verdict.value: int((actual == code).sum()) for verdict, code in _VERDICT_CODES.items()},
            "faults": {cause.value: int((received["cause"] == cause.code).sum()) for cause in Cause},
            "parts_in_bursts": int(sent["burst"].sum()),
            "inspected_in_bursts": int((sent["burst"] & ~is_fault).sum()),
            "share_of_sound_parts_inspected": round(float((~is_fault[is_inspectable]).mean()), 5),
            "verdicts_after_deadline": int((latency > deadline_seconds).sum()),
            "latency_ms": compute_percentiles_ms(latency),
        }
