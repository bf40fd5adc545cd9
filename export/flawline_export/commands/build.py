"""`flawline build`, which is also `build_engine.py`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from flawline.bundles.bundle import DEFAULT_MODEL, Bundle
from flawline.commands.options import JsonOption
from flawline.common.progress import show_progress
from flawline.imaging.geometry import parse_size
from flawline_export.commands import options
from flawline_export.tensorrt.engines import BuildSettings, PluginMode, build_engines, get_unverifiable_reason


def build_model_engines(
    model: Annotated[str, typer.Argument(metavar="[MODEL]", help=options.MODEL_HELP)] = DEFAULT_MODEL,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="BUNDLE", help="Default: MODEL if it is a user bundle, else NAME.bundle."),
    ] = None,
    size: options.SizeOption = None,
    fp16: options.Fp16Option = False,
    fp32: options.Fp32Option = False,
    int8: options.Int8Option = False,
    calibration: options.CalibrationOption = None,
    golden: options.GoldenOption = None,
    plugins: Annotated[
        PluginMode,
        typer.Option(help="Fused ADConv and HAM. auto builds with and without, and the GPU selects the faster."),
    ] = PluginMode.AUTO,
    plugin_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Build with libflawline_plugins instead of the Python plugins.")
    ] = None,
    batch: Annotated[int, typer.Option(help="Frames or tiles per inference.")] = 1,
    gpu: Annotated[
        list[str] | None,
        typer.Option("--gpu", metavar="SM", help="A GPU for TensorRT-RTX to target, such as sm_86. Can be repeated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build TensorRT engines into a bundle, in FP16 by default. Only a checkpoint requires torch."""
    settings = BuildSettings(
        options.select_precision(fp32, fp16, int8), plugins, plugin_library, batch, tuple(gpu or ())
    )
    with show_progress("Building"):
        bundle = build_engines(
            model,
            out,
            settings,
            size=parse_size(size) if size else None,
            calibration_directory=calibration,
            golden_directory=golden,
        )
    if as_json:
        print(json.dumps(_summarize_engines(bundle)))
        return
    (width, height), first_engine = bundle.manifest.input_size, bundle.engines[0]
    for record in bundle.engines:
        print(
            f"{bundle.path / record.file}: {record.precision}, {width}x{height}, batch {record.batch}, "
            f"{record.plugin_layers} plugin layers, {record.package} {record.version}"
        )
    if first_engine.parity:
        print("Verified: passed the parity check on this GPU.")
    else:
        print("Built but not yet verified. The parity check runs when a GPU loads the engine.")
        print(f"This machine cannot run it: {get_unverifiable_reason(first_engine.gpus)}.")


def _summarize_engines(bundle: Bundle) -> dict[str, object]:
    """Return the JSON output: the first engine's fields at the top level, and all engines under `engines`."""
    engines = [
        {
            "engine": str((bundle.path / record.file).absolute()),
            "precision": record.precision,
            "plugin_layers": record.plugin_layers,
            "verified": record.parity is not None,
            **record.model_dump(include={"package", "version", "gpus", "batch", "kernel_count"}),
        }
        for record in bundle.engines
    ]
    return {**engines[0], "bundle": str(bundle.path.absolute()), "size": bundle.manifest.input_size, "engines": engines}
