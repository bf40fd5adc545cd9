"""`flawline export`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from flawline.commands.options import JsonOption
from flawline.common.progress import show_progress
from flawline.imaging.geometry import parse_size
from flawline_export.commands import options


def export_model_bundle(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    out: Annotated[Path, typer.Option("--out", metavar="BUNDLE", help="A new directory, or a bundle to replace.")],
    size: options.SizeOption = None,
    fp16: options.Fp16Option = False,
    fp32: options.Fp32Option = False,
    int8: options.Int8Option = False,
    calibration: options.CalibrationOption = None,
    golden: options.GoldenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a bundle: the ONNX model, its manifest and golden frames. A checkpoint is stored as FP16 by default."""
    from flawline_export.bundling import export_model

    with show_progress("Exporting"):
        manifest = export_model(
            model,
            out,
            size=parse_size(size) if size else None,
            precision=options.select_precision(fp32, fp16, int8),
            calibration_directory=calibration,
            golden_directory=golden,
        ).manifest
    if as_json:
        print(json.dumps({"bundle": str(out), "precision": manifest.precision, "size": manifest.input_size}))
    else:
        width, height = manifest.input_size
        print(f"{out}: {manifest.architecture}, {width}x{height}, {manifest.precision}; passed the CPU parity check")
