import time

import pytest

from flawline.line.core.part import Cause, Outcome, Part
from flawline.line.plc.outbox import Outbox
from flawline.result import Result, Verdict


@pytest.mark.parametrize("first_serial", [1, 2], ids=["link blocked", "session ended"])
@pytest.mark.parametrize(
    ("verdict", "expected"), [(Verdict.PASS, (Verdict.FAULT, Cause.PLC_LINK)), (Verdict.REJECT, (Verdict.REJECT, None))]
)
def test_unacknowledged_pass_becomes_a_fault_and_reject_is_unchanged(first_serial, verdict, expected):
    outbox, now = Outbox(deadline=0.01, timeout=0.001), time.monotonic()
    outbox.open_session(first_serial, wake_link=lambda: None)
    outcome = outbox.submit_outcome(Part(1, 1, now, now + 0.01), Outcome(Result(verdict)))
    assert (outcome.result.verdict, outcome.cause) == expected
