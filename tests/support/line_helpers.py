"""A real bundle whose network finds bright specks, frames for it, and `flawline line` as a child process."""

import itertools
import json
import queue
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np

from flawline.bundles.bundle import Bundle
from flawline.manifest import FrameProfile, Manifest
from support.stub_model import build_stub_onnx

TIMEOUT_SECONDS = 60  # reached only by a failing test
LONG_TIMEOUT_MS = 2000 * TIMEOUT_SECONDS
FRAME_SIZE = (64, 32)

_seeds = itertools.count()


def make_good_frame(size=FRAME_SIZE):
    """Return a frame with unique noise, and a dark mark so that it isn't blank."""
    frame = np.random.default_rng(next(_seeds)).integers(98, 103, size[::-1], np.uint8)
    frame[8:16, 20:28] = 20
    return frame


def make_defective_frame(speck_count=1, gray_level=255):
    """Return a frame with specks in the top row of cells, from the left."""
    frame = make_good_frame()
    for cell_index in range(speck_count):
        frame[2:6, 8 * cell_index + 2 : 8 * cell_index + 6] = gray_level
    return frame


def write_speck_bundle(path, speck_gain=8.0):
    """Write a bundle that overflows above four detections."""
    profile = FrameProfile(width=(64, 64), height=(32, 32), brightness=(0.3, 0.5), contrast=(0.01, 0.3), scale=1)
    manifest = Manifest(
        architecture="stub",
        classes=["speck", "blot"],
        thresholds=[0.6, 0.5],
        input_size=FRAME_SIZE,
        channels=1,
        strides=(8, 16),
        box_bins=1,
        max_detections=4,
        training_frames=profile,
    )
    Bundle.write_directory(
        path,
        build_stub_onnx(speck_gain=speck_gain),
        manifest,
        [make_defective_frame(), make_good_frame(), make_defective_frame(2), make_good_frame()],
    )


def wait_until(predicate):
    """Return the first truthy value of `predicate()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the predicate is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
    return value


def get_cause_or_verdict(inspection):
    """Return the cause of a fault, and otherwise the verdict."""
    return str(inspection.cause or inspection.verdict)


def wait_for_outcome(part):
    return get_cause_or_verdict(part.wait(TIMEOUT_SECONDS))


def read_rows(directory):
    with closing(sqlite3.connect(directory / "records.sqlite")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("SELECT * FROM parts ORDER BY id").fetchall()


class LineProcess:
    """`prelude` is Python source that the child process runs before the command."""

    def __init__(self, config_path, prelude=""):
        program = f"{prelude}\nfrom flawline.cli import main\nmain()"
        command = [sys.executable, "-c", program, "line", config_path, "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
        self.log_lines = []
        self._stdout_lines = queue.Queue()
        self._readers = [
            threading.Thread(target=lambda: [self._stdout_lines.put(line) for line in self.process.stdout]),
            threading.Thread(target=lambda: [self.log_lines.append(line) for line in self.process.stderr]),
        ]
        for reader in self._readers:
            reader.start()

    def wait_for_log(self, text):
        def find_line():
            is_running = self._readers[1].is_alive()
            line = next((line for line in self.log_lines if text in line), None)
            assert line or is_running, "".join(self.log_lines)
            return line

        return wait_until(find_line)

    def read_verdict(self):
        return json.loads(self._stdout_lines.get(timeout=TIMEOUT_SECONDS))

    def wait_for_exit(self):
        """Return the exit code and the unread verdicts."""
        exit_code = self.process.wait(TIMEOUT_SECONDS)
        for reader in self._readers:
            reader.join()
        self.process.stdout.close()
        self.process.stderr.close()
        return exit_code, [self.read_verdict() for _ in range(self._stdout_lines.qsize())]
