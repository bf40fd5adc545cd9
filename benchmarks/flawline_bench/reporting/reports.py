"""Writes and reads benchmark reports. `make gpu-check` imports this module, so it must need no optional package."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flawline.common.filesystem import write_file_atomically
from flawline.errors import ConfigError
from flawline_bench.harness.environment import BackgroundLoadMeter, describe_machine
from flawline_bench.reporting.tables import Report, format_markdown


def format_json(report: Report) -> str:
    return json.dumps(report, indent=1, default=str) + "\n"


def write_report(report: Report, path: Path, replacements: Mapping[str, str] | None = None) -> None:
    """Write `report` atomically as JSON, with each key of `replacements` replaced by its value in the text."""
    text = format_json(report)
    for original, replacement in (replacements or {}).items():
        text = text.replace(original, replacement)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file_atomically(path, text.encode())


def run_benchmark(create_report: Callable[[], dict[str, Any]], output_path: Path | None, as_json: bool) -> None:
    """Print the report. With `output_path`, also write it as JSON, as Markdown and, if it has accuracies, as a plot."""
    if output_path:
        if output_path.suffix.lower() != ".json" or output_path.is_dir():
            raise ConfigError("not a JSON file name", path=output_path, hint="pass --out a name that ends in .json")
        output_path.parent.mkdir(parents=True, exist_ok=True)  # fail before the measurement
    machine, load_meter = describe_machine(), BackgroundLoadMeter()  # first: Ultralytics hides the GPUs in CPU mode
    report = create_report()
    report["machine"] = machine | {"other_load": load_meter.measure_busy_cores()}
    markdown = format_markdown(report)
    print(format_json(report) if as_json else markdown, end="")
    if output_path:
        write_report(report, output_path)
        write_file_atomically(output_path.with_suffix(".md"), markdown.encode(errors="replace"))
        if any("accuracy" in row for row in report.get("latency", {}).values()):
            from flawline_bench.reporting.plot import draw_plot

            draw_plot(report, output_path.with_suffix(".png"))


def read_report_as_markdown(path: Path) -> str:
    try:
        return format_markdown(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError("not a report of `flawline bench`", path=path, hint="pass a file written by --out") from error
