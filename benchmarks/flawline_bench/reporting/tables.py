"""Formats a report as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flawline.errors import ConfigError

Report = Mapping[str, Any]


def format_markdown(report: Report) -> str:
    blocks = [block for key, formatter in _SECTION_FORMATTERS.items() if report.get(key) for block in formatter(report)]
    return "\n\n".join([*blocks, _format_machine(report["machine"])]) + "\n"


def replace_block(document: str, name: str, markdown: str) -> str:
    """Return `document` with `markdown` between `<!-- name -->` and `<!-- /name -->`."""
    start_tag, end_tag = f"<!-- {name} -->", f"<!-- /{name} -->"
    prefix, _, suffix = document.partition(start_tag)
    if end_tag not in suffix:
        raise ConfigError(f"the document has no block named {name}", hint=f"add the lines {start_tag} and {end_tag}")
    return f"{prefix}{start_tag}\n{markdown}{suffix[suffix.index(end_tag) :]}"


def format_hardware(machine: Report) -> str:
    return f"{machine['processor']} ({machine['cores']}-core, {machine['arithmetic']}), {machine['gpu'] or 'no GPU'}"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], align_right: bool = False) -> str:
    """Return a Markdown table. `align_right` applies to every column but the first."""
    delimiters = ["---", *["---:" if align_right else "---"] * (len(headings) - 1)]
    lines = [headings, delimiters, *([_format_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 999 else f"{value:,.0f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else re.sub(r"([\\|<*`\[])", r"\\\1", " ".join(str(value).split()))


def _format_targets(report: Report) -> Iterator[str]:
    def format_row(target: Report) -> list[str]:
        goal = f"{'at most ' * target['at_most']}{target['goal']:g}{target['unit']}"
        return [target["name"], goal, f"{target['figure']:.2f}{target['unit']}", "met" if target["met"] else "missed"]

    yield format_table(["Target", "Goal", "Measured", "Result"], map(format_row, report["targets"]))


def _format_latency(report: Report) -> Iterator[str]:
    frames, rows = report["frames"], report["latency"]
    input_sizes = sorted({"{}x{}".format(*model["input_size"]) for model in report["models"].values()})
    yield "Milliseconds from frame to result, on {} frames of about {}x{}, at an input of {}:".format(
        frames["count"], *frames["median_size"], " or ".join(input_sizes)
    )
    yield format_table(
        ["Runner", "p50", "p99", "Max", "Before", "Network", "After", "Stream, FPS", "Frames with boxes", "Calls"],
        (
            [name, *_get_percentiles(row["frame"])]
            + [row.get("stages_ms", {}).get(stage) for stage in ("before", "network", "after")]
            + [row["stream_fps"], row["frames_with_boxes"], row["frame"]["calls"]]
            for name, row in rows.items()
        ),
    )
    if pauses := next(iter(rows.values())).get("after_pause"):
        yield format_table(
            ["Runner", "Backend", "First frame", *(f"After {pause} s: p50, p99, max" for pause in pauses)],
            (
                [name, row["backend"], row["first_frame_ms"]]
                + [", ".join(map(_format_cell, _get_percentiles(timing))) for timing in row["after_pause"].values()]
                for name, row in rows.items()
            ),
        )
    if accuracy_rows := [[name, *_format_accuracy(row["accuracy"])] for name, row in rows.items() if "accuracy" in row]:
        yield format_table(["Runner", "mAP50", "mAP50-95", "Source"], accuracy_rows)


def _get_percentiles(timing: Report) -> list[float]:
    return [timing[key] for key in ("p50_ms", "p99_ms", "max_ms")]


def _format_accuracy(accuracy: Report) -> list[str]:
    scores = [f"{accuracy[key]:.3f}" for key in ("map50", "map50_95")]
    if "method" in accuracy:
        return [*scores, f"Quoted: {accuracy['method']}"]
    return [*scores, f"This run, on {accuracy['images']} validation images"]


def _format_startup_runs(report: Report) -> Iterator[str]:
    yield format_table(
        ["A new process, on one image", "First result, s", "Peak memory, MB", "Runs"],
        ([name, row["first_result_s"], row["peak_mb"], row["runs"]] for name, row in report["starts"].items()),
    )


def _format_directory_runs(report: Report) -> Iterator[str]:
    yield format_table(
        [f"A new process, on {report['images']:,} JPEGs at {report['size']} px", "Seconds", "Peak memory, MB"],
        ([name, row["seconds"], row["peak_mb"]] for name, row in report["folders"].items()),
    )


def _format_training(report: Report) -> Iterator[str]:
    title = f"YOLOv8n at {report['size']} px, batch {report['batch']}"
    yield format_table(
        [title, "Images/s", "Slowest and fastest epoch", "Precision", "Threads", "Peak memory, MB"],
        (
            [name, row["images_per_second"], f"{min(row['epochs']):.1f}, {max(row['epochs']):.1f}"]
            + [row[key] for key in ("precision", "threads", "peak_mb")]
            for name, row in report["training"].items()
        ),
    )


def _format_papers(report: Report) -> Iterator[str]:
    for name, paper in report["papers"].items():
        device_name = report["machine"]["gpu"] if paper["device"] == "cuda" else "CPU"
        yield f"{name.upper()}, frames per second at {paper['size']} px:"
        columns = [f"Paper, {paper['gpu']}", f"PyTorch, {device_name}", f"Deployed, {device_name}"]
        yield format_table(
            ["Table", "Row", "Network", "Parameters", *columns, "Skip reason"],
            (
                [row["table"], row["label"], row.get("network"), row.get("parameters"), f"{row['paper_fps']:g}"]
                + [row.get(mode, {}).get("fps") for mode in ("pytorch", "deployed")]
                + [row.get("why_not")]
                for row in paper["rows"]
            ),
        )


def _format_skipped(report: Report) -> Iterator[str]:
    yield format_table(["Skipped", "Reason"], report["not_run"].items())


def _format_machine(machine: Report) -> str:
    versions, load = machine["versions"], machine["other_load"]
    packages = [f"{name} {versions[name]}" for name in ("openvino", "torch", "ultralytics") if name in versions]
    load_text = "" if load is None else f" Other programs kept {load:g} cores busy."
    return f"{format_hardware(machine)}; {', '.join(packages)}.{load_text}"


_SECTION_FORMATTERS = {
    "targets": _format_targets,
    "latency": _format_latency,
    "starts": _format_startup_runs,
    "folders": _format_directory_runs,
    "training": _format_training,
    "papers": _format_papers,
    "not_run": _format_skipped,
}
