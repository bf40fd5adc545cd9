"""`flawline models`."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from flawline.commands.options import JsonOption
from flawline.errors import ConfigError, require_extra


def list_architectures(
    classes: Annotated[int, typer.Option(min=1)] = 5,
    channels: Annotated[int, typer.Option(help="1 for grayscale, 3 for color.")] = 3,
    variants: Annotated[bool, typer.Option("--variants", help="Also list the papers' ablation variants.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the architectures, with their fused parameter counts and their GFLOPs at 640x640."""
    if channels not in (1, 3):
        raise ConfigError(f"--channels must be 1 (grayscale) or 3 (color), got {channels}")
    with require_extra("train"):
        from flawline_train.models import ARCHITECTURES, VARIANTS, measure_complexity

    configs = ARCHITECTURES | VARIANTS if variants else ARCHITECTURES
    rows = [(name, *measure_complexity(config, classes, channels)) for name, config in configs.items()]
    if as_json:
        records = [{"name": name, "parameters": count, "gflops": round(gflops, 2)} for name, count, gflops in rows]
        print(json.dumps(records))
        return
    table = Table("Model", Column("Parameters", justify="right"), Column("GFLOPs", justify="right"), box=None)
    for name, parameter_count, gflops in rows:
        table.add_row(name, f"{parameter_count:,}", f"{gflops:.1f}")
    Console().print(table)
