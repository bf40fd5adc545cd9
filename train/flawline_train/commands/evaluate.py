"""`flawline eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flawline.commands.options import JsonOption
from flawline.common.filesystem import write_file_atomically
from flawline.errors import ConfigError
from flawline.loading import locate_model
from flawline_train.commands.options import (
    DataArgument,
    DeviceOption,
    FitOption,
    GoodOption,
    ModelArgument,
    PartsOption,
    RulesOption,
    SideOption,
    SplitOption,
)
from flawline_train.commands.printing import print_table
from flawline_train.evaluation.eval_dataset import load_eval_dataset
from flawline_train.evaluation.evaluator import DetectorOptions, Evaluator, open_model_for_dataset
from flawline_train.evaluation.metrics import Scores
from flawline_train.evaluation.report import render_report


def evaluate_model(
    model: ModelArgument,
    data: DataArgument,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    side: SideOption = "val",
    report: Annotated[Path | None, typer.Option(metavar="HTML", help="Write an HTML sign-off report.")] = None,
    rules: RulesOption = None,
    device: DeviceOption = "auto",
    fit: FitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a model on labeled images: mAP, escape rate and overkill rate."""
    locate_model(model)
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise ConfigError("not an HTML file name", path=report, hint="pass --report a path that ends in .html")
    dataset = load_eval_dataset(data, split, good or (), parts, side, by_part=report is not None)
    evaluator = Evaluator(open_model_for_dataset(model, dataset), dataset, DetectorOptions(device, fit, rules))
    rejected = evaluator.compute_rejected_mask(evaluator.bundle.manifest.thresholds)
    scores = evaluator.compute_metrics(rejected)
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(report, render_report(model, evaluator, scores, rejected).encode(errors="replace"))
    image_count, defective_count = len(evaluator.samples), int(evaluator.defective.sum())
    if as_json:
        counts = {"images": image_count, "bad_images": defective_count, "faults": evaluator.fault_count}
        thresholds = dict(zip(evaluator.bundle.manifest.classes, evaluator.manifest.thresholds, strict=False))
        print(json.dumps({**asdict(scores), **counts, "thresholds": thresholds, "backend": evaluator.backend}))
    else:
        _print_scores(scores, image_count, defective_count, evaluator.fault_count)
        print(f"Backend: {evaluator.backend}" + (f"; report: {report}" if report else ""))


def _print_scores(scores: Scores, image_count: int, defective_count: int, fault_count: int) -> None:
    print_table(
        ["Class", "Boxes", "mAP50", "mAP50-95", "Precision", "Recall", "F1"],
        [
            [name, row.boxes]
            + [
                f"{value:.3f}" if row.boxes else ""
                for value in (row.map50, row.map50_95, row.precision, row.recall, row.f1)
            ]
            for name, row in [*scores.per_class.items(), ("All", scores)]
        ],
    )
    for title, rate, total_count, category, outcome in [
        ("Escapes", scores.escape_rate, defective_count, "defective", "pass"),
        ("Overkill", scores.overkill_rate, image_count - defective_count, "good", "don't pass"),
    ]:
        if rate is None:
            print(f"{title}: cannot be estimated without {category} images")
        else:
            print(f"{title}: {rate:.1%} ({round(rate * total_count)} of {total_count} {category} images {outcome})")
    if scores.escapes_at_10_overkill is not None:
        print(f"Escapes at 10% overkill: {scores.escapes_at_10_overkill:.1%}")
    if fault_count:
        print(f"Faults: {fault_count} image(s) could not be inspected; `flawline detect` prints the reason")
