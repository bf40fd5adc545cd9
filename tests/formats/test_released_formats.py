"""Each numbered directory contains files as that format version stored them. They are never regenerated."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from flawline import Detector
from flawline.line import Station
from flawline.line.storage.database import open_records
from flawline.line.storage.replay import replay_stored_images
from flawline.loading import open_model


@pytest.fixture(params=["1"])
def stored_directory(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", ["model.safetensors", "bundle"])
def test_stored_model_detections_are_unchanged(stored_directory, name):
    frames = open_model(stored_directory / "bundle").golden().frames
    with Detector(stored_directory / name, "cpu") as detector:
        results = detector.batch(frames)
        assert list(detector.classes) == ["scratch", "pit", "stain"]
    assert [result.verdict for result in results] == ["reject", "pass"] * 3
    np.testing.assert_allclose(results[0].boxes, [[68.1, 21.1, 102.7, 60]], atol=1)


def test_stored_records_replay_and_accept_new_rows(stored_directory):
    with Detector(stored_directory / "bundle", "cpu") as detector:
        assert [
            (replayed.part, replayed.before, replayed.after)
            for replayed in replay_stored_images(stored_directory / "records", detector)
        ] == [(1, "reject", "reject")]
    with Station(
        stored_directory / "bundle", lambda part: None, records={"folder": stored_directory / "records"}
    ) as station:
        station.fault("no camera", 4).wait()
    with closing(open_records(stored_directory / "records", write=False)) as records:
        rows = [tuple(row) for row in records.execute("SELECT part, verdict FROM parts ORDER BY id")]
    assert rows == [(1, "reject"), (2, "pass"), (3, "fault"), (4, "fault")]
