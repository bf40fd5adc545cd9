import configparser
import subprocess
import sys
from pathlib import Path

from flawline.line.config import read_config

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(name):
    process = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, encoding="utf-8", timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_embed_example_fits_twenty_lines_and_prints_every_verdict_type():
    assert len((EXAMPLES / "embed.py").read_text().splitlines()) <= 20
    part_ids, verdicts = zip(*(line.split()[:2] for line in run_example("embed.py")), strict=True)
    assert list(map(int, part_ids)) == list(range(1, len(part_ids) + 1))
    assert set(verdicts[:-2]) == {"pass", "reject"}
    assert verdicts[-2:] == ("fault", "fault")


def test_simulated_line_prints_every_scenario():
    lines = run_example("simulated_line.py")
    assert {line.split()[-1] for line in lines[:-6]} == {"pass", "reject"}
    assert [line.split()[-1] for line in lines[-6:-2]] == ["frozen", "bad_frame", "no_frame", "missed_trigger"]
    assert lines[-1].split()[-3:] in (["part", "1", "pass"], ["part", "1", "reject"])


def test_systemd_unit_restarts_the_line_and_has_a_sufficient_stop_timeout():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES / "flawline-line.service")
    service, settings = unit["Service"], read_config(EXAMPLES / "line.toml")
    assert service["ExecStart"].split("/flawline ")[1].startswith("line ")
    assert (service["Restart"], service["RestartForceExitStatus"]) == ("on-failure", "SIGHUP")
    assert float(service["TimeoutStopSec"]) > settings.deadline + settings.hang_timeout
