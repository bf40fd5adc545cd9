"""Options shared by `flawline export` and `flawline build`."""

from pathlib import Path
from typing import Annotated

import typer

from flawline.errors import ConfigError
from flawline.manifest import Precision

MODEL_HELP = "A checkpoint, a bundle, an Ultralytics ONNX file or a bundled model's name."

SizeOption = Annotated[
    str | None, typer.Option("--size", metavar="S", help="The input size: 640, or WxH. By default, the model's.")
]
Fp16Option = Annotated[bool, typer.Option("--fp16", help="Half precision.")]
Fp32Option = Annotated[bool, typer.Option("--fp32", help="Full precision, for a model that overflows FP16.")]
Int8Option = Annotated[bool, typer.Option("--int8", help="8-bit convolutions. Requires --calibration on first use.")]
CalibrationOption = Annotated[
    Path | None, typer.Option("--calibration", metavar="DIR", help="Typical good and defective frames, for --int8.")
]
GoldenOption = Annotated[
    Path | None,
    typer.Option("--golden", metavar="DIR", help="Good and defective frames for an ONNX file's parity check."),
]


def select_precision(fp32: bool, fp16: bool, int8: bool) -> Precision | None:
    """Return the precision that the flags select. --int8 allows --fp16, since unquantized layers run in FP16."""
    if fp32 and (fp16 or int8):
        raise ConfigError("--fp32 cannot be combined with --fp16 or --int8", hint="pass only one of them")
    return "int8" if int8 else "fp16" if fp16 else "fp32" if fp32 else None
