"""Arguments shared by the commands that read a dataset."""

from pathlib import Path
from typing import Annotated

import typer

DataArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A directory of YOLO, COCO, Pascal VOC, LabelMe or mask labels, or a data.yaml."
    ),
]
SplitOption = Annotated[
    Path | None,
    typer.Option("--split", metavar="CSV", help="Rows of path,split (train, val or test), relative to DATA."),
]
GoodOption = Annotated[
    list[Path] | None,
    typer.Option("--good", metavar="DIR", help="A directory of good parts, which need no labels. Repeatable."),
]
PartsOption = Annotated[
    Path | None,
    typer.Option("--parts", metavar="CSV", help="Rows of path,part: all images of a part stay in one split."),
]
BitDepthOption = Annotated[
    int | None,
    typer.Option(
        metavar="BITS", help="Camera bit depth: 8, 10, 12, 14 or 16.", show_default="the minimum for the pixel values"
    ),
]

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A bundle, a checkpoint, an ONNX file or a bundled model's name.")
]
SideOption = Annotated[
    str, typer.Option(metavar="val|test|train|all", help="The split to use. Pass all for a dataset of new parts.")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
FitOption = Annotated[str | None, typer.Option(help="For large frames: tile, or resize.")]
RulesOption = Annotated[Path | None, typer.Option(metavar="TOML", help="The verdict rules that the line uses.")]
