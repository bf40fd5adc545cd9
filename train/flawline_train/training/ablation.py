"""The papers' ablation tables: which models each compares, and their results as Markdown."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from flawline.common.filesystem import write_file_atomically
from flawline_train.checkpoint import load_checkpoint
from flawline_train.data.dataset import Dataset
from flawline_train.evaluation.bootstrap import compute_score_intervals
from flawline_train.evaluation.metrics import score_detections
from flawline_train.training.checkpoint_metadata import detect_samples
from flawline_train.training.recipe import Recipe
from flawline_train.training.trainer import Trainer


def _list_variants(base_model: str, *suffixes: str) -> list[str]:
    return [base_model, *(f"{base_model}+{suffix}" for suffix in suffixes)]


ABLATION_TABLES: dict[str, list[str]] = {
    "ahf-3": _list_variants("yolov8n", "gsconv", "spdconv", "dyconv", "odconv", "adconv"),
    "ahf-4": _list_variants("yolov8n", "ca", "gam", "ema", "bam", "ham"),
    "ahf-5": _list_variants("yolov8n", "iou", "diou", "eiou", "alpha-iou", "focal-eiou"),
    "ahf-6": [*_list_variants("yolov8n", "adconv", "ham", "focal-eiou", "adconv+focal-eiou"), "ahf"],
    "fsnb-3": [*_list_variants("yolov8s", "f", "fs", "fsb"), "fsnb"],
    "fsnb-3-n": [*_list_variants("yolov8n", "f", "fs", "fsb"), "fsnb-n"],
}
_COLUMN_TITLES = {"map50": "mAP50", "map50_95": "mAP50-95", "f1": "F1", "precision": "Precision", "recall": "Recall"}

RunScores = dict[str, Any]  # a run's scores, and their bootstrap intervals


def train_and_score(dataset: Dataset, recipe: Recipe, output_directory: Path) -> RunScores:
    """Train and score one model, reusing any results in `output_directory`."""
    run_path = output_directory / f"{recipe.model}-seed{recipe.seed}"
    checkpoint_path = Trainer(dataset, recipe, run_path).run_training()
    validation_labels = [[sample.path.name, sample.part, sample.boxes.tolist()] for sample in dataset.val]
    scores_path = run_path / "scores.json"
    if not scores_path.exists() or json.loads(scores_path.read_bytes())["scored_on"] != validation_labels:
        checkpoint = load_checkpoint(checkpoint_path)
        detections = detect_samples(checkpoint.network, checkpoint.manifest, dataset.val)
        score_arguments = dataset.val, detections, checkpoint.manifest
        run_scores = asdict(score_detections(*score_arguments)) | {
            "intervals": compute_score_intervals(*score_arguments),
            "scored_on": validation_labels,
        }
        write_file_atomically(scores_path, json.dumps(run_scores).encode())
    return json.loads(scores_path.read_bytes())


def format_markdown_table(scores_by_model: dict[str, list[RunScores]]) -> str:
    """Intervals are bootstrapped over parts with one seed per row, and Student's t intervals with several."""
    lines = [["Model", *_COLUMN_TITLES.values()], ["---"] * (1 + len(_COLUMN_TITLES))]
    lines += [
        [f"`{model}`", *(_format_cell(runs, metric) for metric in _COLUMN_TITLES)]
        for model, runs in scores_by_model.items()
    ]
    seed_count = len(next(iter(scores_by_model.values())))
    interval_source = f"over {seed_count} seeds" if seed_count > 1 else "from resampling the validation parts"
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{table}\nIn brackets: 95% intervals, {interval_source}.\n"


def _format_cell(runs: list[RunScores], metric: str) -> str:
    values = np.array([run_scores[metric] for run_scores in runs])
    if len(values) == 1:
        low, high = runs[0]["intervals"][metric]
    else:
        half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        low, high = np.clip([values.mean() - half_width, values.mean() + half_width], 0, 1)
    return f"{values.mean():.3f} ({low:.2f} to {high:.2f})"
