"""Checks the station over a GPU detector, on a bundle's golden frames."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from flawline import Detector, Verdict
from flawline.bundles.bundle import Bundle
from flawline.line import Station
from flawline.line.storage.database import open_records
from flawline.tasks.detection.decode import Decoder
from flawline_bench.gpu.runner import StepResult
from flawline_bench.harness.timing import summarize_durations

_TIMEOUT_MS = 60_000  # the step measures latency, so a slow machine must not cause `late` faults


def check_station(bundle: Bundle, round_count: int, load: Callable[..., Detector] = Detector) -> StepResult:
    """Push each golden frame `round_count` times one at a time, then once in a burst, with records enabled.

    Every verdict must equal the FP32 reference's, and be recorded. `load` is the `Station` argument of that name.
    """
    golden = bundle.golden()
    has_defect = (golden.class_logits >= Decoder(bundle.manifest).logit_thresholds).any((1, 2))
    expected = [Verdict.REJECT if defective else Verdict.PASS for defective in has_defect] * (round_count + 1)
    with tempfile.TemporaryDirectory() as directory:
        with Station(
            bundle.path,
            load=load,
            device="cuda",
            deadline_ms=_TIMEOUT_MS,
            repeat_window=1,
            records={"folder": directory},
        ) as station:
            sequential = [station.push(frame).wait() for frame in golden.frames * round_count]
            burst = [part.wait() for part in [station.push(frame) for frame in golden.frames]]
        with closing(open_records(Path(directory), write=False)) as database:
            (record_count,) = database.execute("SELECT count(*) FROM parts").fetchone()
    result = {
        "backend": station.model.backend,
        "parts": len(expected),
        "rejects": expected.count(Verdict.REJECT),
        "latency": summarize_durations([inspection.latency for inspection in sequential]),
    }
    errors = [
        f"part {inspection.part_id}: the verdict is {inspection.verdict} ({inspection.reason}); expected {verdict}"
        for inspection, verdict in zip(sequential + burst, expected, strict=True)
        if inspection.verdict is not verdict
    ]
    if record_count != len(expected):
        errors.append(f"{record_count} parts were recorded; expected {len(expected)}")
    return result | ({"passed": False, "error": errors[0]} if errors else {"passed": True})
