"""The plot of accuracy against latency."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from flawline_bench.reporting.tables import format_hardware


def draw_plot(report: Mapping[str, Any], path: Path) -> None:
    """Save the plot to `path`. A runner with no accuracy is drawn as a vertical line at its latency."""
    figure = Figure((8, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    handles, labels = [], []
    for index, (name, row) in enumerate(report["latency"].items()):
        latency_ms, color, accuracy = row["frame"]["p50_ms"], f"C{index}", row.get("accuracy")
        if accuracy is None:
            handles.append(axes.axvline(latency_ms, color=color, linestyle=":"))
            labels.append(f"{name}\n(accuracy not measured)")
        else:
            is_quoted = "method" in accuracy
            fill_color = "none" if is_quoted else color
            handles += axes.plot(latency_ms, accuracy["map50"], "o", color=color, ms=9, mfc=fill_color, mew=2)
            labels.append(name + "\n(quoted accuracy)" * is_quoted)
    max_latency_ms = max(row["frame"]["p50_ms"] for row in report["latency"].values())
    axes.set(xlabel="Frame to result, ms (median)", ylabel="mAP50", xlim=(0, max_latency_ms * 1.1))
    axes.set_ylim(max(0, axes.get_ylim()[0] - 0.1), 1)
    axes.set_title(format_hardware(report["machine"]), loc="left")
    axes.grid(alpha=0.3)
    for text in figure.legend(handles, labels, loc="outside right center", frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)  # model names are user input
    figure.savefig(path)
