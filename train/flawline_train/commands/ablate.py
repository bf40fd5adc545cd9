"""`flawline ablate`."""

from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from flawline.errors import require_extra
from flawline_train.commands.options import BitDepthOption, DataArgument, GoodOption, PartsOption, SplitOption
from flawline_train.commands.train import EpochsOption, RecipeOption, SizeOption
from flawline_train.data.loader import load_dataset


def run_ablation(
    table: Annotated[str, typer.Argument(help="ahf-3, ahf-4, ahf-5, ahf-6, fsnb-3 or fsnb-3-n.")],
    data: DataArgument,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Parent directory of the runs. Repeat the command to resume.")
    ],
    size: SizeOption = None,
    epochs: EpochsOption = None,
    seeds: Annotated[int, typer.Option(min=1, help="Number of runs per row.")] = 1,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    bit_depth: BitDepthOption = None,
    recipe: RecipeOption = None,
) -> None:
    """Train each row of a paper's ablation table with the same recipe, and write DIR/TABLE.md."""
    with require_extra("train"):
        from flawline_train.models.config import check_choice
        from flawline_train.training.ablation import ABLATION_TABLES, RunScores, format_markdown_table, train_and_score
        from flawline_train.training.recipe import load_recipe

    check_choice("table", table, ABLATION_TABLES)
    scores_by_model: dict[str, list[RunScores]] = {model: [] for model in ABLATION_TABLES[table]}
    base_recipe = load_recipe(recipe, size=size, epochs=epochs)
    dataset = load_dataset(data, split, good or (), parts, bit_depth)
    seed_range = range(base_recipe.seed, base_recipe.seed + seeds)
    for run_number, (seed, model) in enumerate(product(seed_range, scores_by_model), 1):
        Console(stderr=True).rule(f"Run {run_number} of {seeds * len(scores_by_model)}: {model}, seed {seed}")
        run_recipe = base_recipe.model_copy(update={"model": model, "seed": seed})
        scores_by_model[model].append(train_and_score(dataset, run_recipe, out))
    markdown = format_markdown_table(scores_by_model)
    (out / f"{table}.md").write_text(markdown, encoding="utf-8")
    print(markdown, end="")
