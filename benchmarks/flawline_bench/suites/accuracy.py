"""The accuracy reported with a latency: measured as by `flawline eval`, or quoted from a TOML file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from flawline.bundles.bundle import Bundle
from flawline.common.config import Settings, check_settings, read_toml
from flawline.errors import ConfigError
from flawline_train.evaluation.eval_dataset import EvalDataset
from flawline_train.evaluation.evaluator import DetectorOptions, Evaluator


class QuotedAccuracy(Settings):
    """The `--quote` file. `contender` is the label of a baseline."""

    contender: str
    size: int
    map50: Annotated[float, Field(ge=0, le=1)]
    map50_95: Annotated[float, Field(ge=0, le=1)]
    method: Annotated[str, Field(min_length=1)]


def measure_accuracy(bundle: Bundle, eval_dataset: EvalDataset, setup: DetectorOptions) -> dict[str, Any]:
    evaluator = Evaluator(bundle, eval_dataset, setup)
    scores = evaluator.compute_metrics(evaluator.compute_rejected_mask(bundle.manifest.thresholds))
    return {"map50": round(scores.map50, 3), "map50_95": round(scores.map50_95, 3), "images": len(evaluator.samples)}


def read_quoted_accuracy(path: Path, baselines: list[str], size: int) -> QuotedAccuracy:
    quote = check_settings(QuotedAccuracy, read_toml(path), path)
    if quote.contender not in baselines:
        raise ConfigError(f"unknown baseline {quote.contender!r}", path=path, hint=f"use one of {', '.join(baselines)}")
    if quote.size != size:
        raise ConfigError(
            f"the accuracy was measured at {quote.size} px, but --size is {size}",
            path=path,
            hint=f"pass --size {quote.size}",
        )
    return quote
