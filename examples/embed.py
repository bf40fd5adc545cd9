"""Embed a station in your own program. The model's golden frames simulate a camera."""

import numpy as np

from flawline.line import Inspection, Station
from flawline.loading import open_model

frames = open_model("magnetic-tile").golden().frames


def handle_verdict(inspection: Inspection) -> None:  # called once for each part, in order; divert all but "pass"
    print(inspection.part_id, inspection.verdict, inspection.reason)


with Station("magnetic-tile", handle_verdict, deadline_ms=5000) as station:
    for part_id, frame in enumerate(frames, start=1):
        station.push(frame, part_id)
    station.push(np.zeros_like(frames[0]), len(frames) + 2)  # a missed trigger, then a dark frame: two faults
