"""`flawline train`."""

from pathlib import Path
from typing import Annotated

import typer

from flawline.errors import require_extra
from flawline_train.commands.options import BitDepthOption, DataArgument, GoodOption, PartsOption, SplitOption
from flawline_train.data.loader import load_dataset

RecipeOption = Annotated[
    str | None, typer.Option(metavar="NAME|TOML", help="A preset name or a recipe file. Other options override it.")
]
SizeOption = Annotated[
    str | None, typer.Option(metavar="640|WxH", help="Network input size.", show_default="the image size, up to 640")
]
EpochsOption = Annotated[
    int | None, typer.Option(help="An epoch samples each defective part about once.", show_default="100")
]


def train_model(
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Run directory. Repeat the command to resume.")],
    model: Annotated[str | None, typer.Option(help="A name from `flawline models`.", show_default="ahf")] = None,
    size: SizeOption = None,
    epochs: EpochsOption = None,
    batch: Annotated[int | None, typer.Option(help="Batch size per device.", show_default="16")] = None,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    bit_depth: BitDepthOption = None,
    recipe: RecipeOption = None,
    init: Annotated[Path | None, typer.Option(metavar="CHECKPOINT", help="Initialize from this checkpoint.")] = None,
    teacher: Annotated[
        str | None,
        typer.Option(metavar="imagenet|CHECKPOINT", help="Model to distill. `imagenet` downloads ResNet-18."),
    ] = None,
    tile_scale: Annotated[
        float | None, typer.Option(help="Split large frames into tiles, at this many input pixels per frame pixel.")
    ] = None,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
) -> None:
    """Train a model, and write DIR/model.safetensors."""
    with require_extra("train"):
        from flawline_train.checkpoint import load_checkpoint
        from flawline_train.training.recipe import load_recipe
        from flawline_train.training.trainer import Trainer

    initial_checkpoint = load_checkpoint(init) if init else None
    settings = load_recipe(
        recipe, model=model, size=size, epochs=epochs, batch=batch, tile_scale=tile_scale, seed=seed, teacher=teacher
    )
    manifest = initial_checkpoint.manifest if initial_checkpoint else None
    if manifest and ("model" not in settings.model_fields_set or settings.model == manifest.architecture):
        network = manifest.network | settings.network
        settings = settings.model_copy(update={"model": manifest.architecture, "network": network})
    print(
        Trainer(
            load_dataset(data, split, good or (), parts, bit_depth), settings, out, initial_checkpoint
        ).run_training()
    )
