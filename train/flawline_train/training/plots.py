"""Plots of a run's history."""

from pathlib import Path

from matplotlib.figure import Figure

from flawline_train.losses.detection import LOSS_TERMS

History = list[dict[str, float]]  # one row per epoch

_PANELS = {
    "Training loss": LOSS_TERMS,
    "Validation mAP": ("map50", "map50_95"),
    "Images per second": ("images_per_second",),
}


def plot_history(history: History, path: Path) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for key in keys:
            rows = [row for row in history if key in row]
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", markersize=3, label=key)
        axes.set(title=title, xlabel="Epoch", ylim=(0, None))
        axes.grid(alpha=0.3)
        if len(keys) > 1:
            axes.legend()
    figure.savefig(path, dpi=100)
