"""The station benchmarks. The soak test must detect a station that returns incorrect or late verdicts."""

import json
import logging
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

from flawline.backends.cpu.backend import CpuBackend
from flawline.line import Station
from flawline.line.core.duplicates import RecentFrames
from flawline.result import Verdict
from flawline_bench.soak import instrumentation, load_generator, overhead, runner
from flawline_bench.soak.verifier import VerdictVerifier


def test_soak_reports_no_errors_for_a_correct_station(trained_bundle, monkeypatch):
    monkeypatch.setattr(runner, "PARTS_PER_ROUND", 66)  # six rounds, one for each type of injected failure
    # The deadline is long enough that no pass verdict comes near it, even on a busy machine.
    report = runner.run_soak(str(trained_bundle), part_count=400, deadline_ms=500, device="cpu", seed=0)
    assert not any(report["errors"].values()), report["errors"]
    assert sum(report["verdicts"].values()) == report["parts"] == 400
    assert all(report["verdicts"].values())
    failure_names = ["lose_frame", "delay_frame", "stall", "fail", "hang", "reload_badly"]
    assert [report["injected"][name] for name in [*failure_names, "reload"]] == [1, 1, 1, 1, 1, 1, 6]


def test_soak_detects_a_station_that_accepts_frozen_frames(trained_bundle, monkeypatch):
    monkeypatch.setattr(RecentFrames, "register_frame_hash", lambda *_: None)
    monkeypatch.setattr(load_generator, "FRAME_FAULT_RATE", 0.3)
    errors = runner.run_soak(str(trained_bundle), part_count=400, deadline_ms=200, device="cpu", seed=0)["errors"]
    assert errors["false_passes"] and errors["false_rejects"]


def test_soak_command_fails_on_a_late_pass(cli, trained_bundle, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.CRITICAL, "flawline")  # restores the level, which the command changes
    record_verdict, delays = VerdictVerifier.record_verdict, [0.25]

    def delay_first_pass(verifier, inspection):
        if inspection.verdict is Verdict.PASS and delays:
            time.sleep(delays.pop())
        record_verdict(verifier, inspection)

    monkeypatch.setattr(VerdictVerifier, "record_verdict", delay_first_pass)
    options = ["--parts", 200, "--deadline-ms", 200, "--device", "cpu", "--out", tmp_path / "new" / "soak.json"]
    result = cli.run("bench", "soak", trained_bundle, *options)
    assert result.exit_code == 1 and "failed these checks: late_passes" in result.stderr
    assert (tmp_path / "new" / "soak.json").read_text() == result.stdout
    assert list(json.loads(result.stdout)["machine"]) == ["system", "cores", "python"]


def test_overhead_counts_station_time_and_excludes_backend_time(cli, trained_bundle, monkeypatch):
    clock = [0.0]

    def add_delay(function, seconds):
        def call_with_delay(*arguments, **options):
            clock[0] += seconds
            return function(*arguments, **options)

        return call_with_delay

    fake_time = SimpleNamespace(perf_counter=lambda: clock[0], sleep=lambda seconds: None)
    monkeypatch.setattr(overhead, "time", fake_time)
    monkeypatch.setattr(instrumentation, "time", fake_time)
    monkeypatch.setattr(CpuBackend, "finish_jobs", add_delay(CpuBackend.finish_jobs, 0.008))
    monkeypatch.setattr(Station, "push", add_delay(Station.push, 0.002))
    options = ["--parts", 6, "--pauses", 1, "--device", "cpu"]
    report = json.loads(cli.get_stdout("bench", "overhead", trained_bundle, *options))
    for case in ("golden_frames", "after_0.1_s", "after_1_s", "5_megapixels", "5_megapixels_no_copy"):
        assert [report[case][key]["p50"] for key in ("detector_ms", "station_ms", "added_ms")] == [8, 10, 2]


def test_verifier_counts_late_lost_duplicate_and_unrecorded_verdicts(tmp_path, monkeypatch):
    clock, verifier, database_path = [0.0], VerdictVerifier(4), tmp_path / "records"
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for part_id in (1, 2, 3, 4):
        verifier.expect_verdict(part_id, Verdict.PASS)
    for part_id, timestamp in (1, 0.09), (2, 0.09), (2, 0.09), (4, 0.11):
        clock[0] = timestamp
        verifier.record_verdict(SimpleNamespace(part_id=part_id, verdict=Verdict.PASS, cause=None))
    with closing(sqlite3.connect(database_path)) as connection:
        connection.executescript("CREATE TABLE parts (id, part, verdict); INSERT INTO parts VALUES (1, 1, 'reject')")
    errors = {name: count for name, count in verifier.verify_verdicts(0.1, database_path)["errors"].items() if count}
    assert errors == {"late_passes": 1, "lost": 1, "doubled": 1, "out_of_order": 1, "records_that_differ": 4}
