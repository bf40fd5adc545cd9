"""`flawline calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flawline.bundles.bundle import MANIFEST_FILE, Bundle, check_destination
from flawline.commands.options import JsonOption
from flawline.errors import ConfigError, DataError
from flawline.loading import is_bundled_model, locate_model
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
from flawline_train.evaluation.binomial_bounds import DEFAULT_CONFIDENCE
from flawline_train.evaluation.calibration import Calibration, calibrate_thresholds, check_defective_part_count
from flawline_train.evaluation.eval_dataset import load_eval_dataset
from flawline_train.evaluation.evaluator import DetectorOptions, Evaluator, open_model_for_dataset


def _parse_fraction(text: str) -> float:
    number = str(text).strip().replace(",", ".")
    value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    if not 1e-9 <= value < 1:
        raise typer.BadParameter(f"expected a fraction between 0 and 1 (0.01) or a percentage (1%), got {text}")
    return value


def calibrate_model(
    model: ModelArgument,
    data: DataArgument,
    max_escape: Annotated[
        float,
        typer.Option(parser=_parse_fraction, metavar="RATE", help="Maximum fraction of defective parts that pass."),
    ] = 0.01,
    confidence: Annotated[
        float, typer.Option(parser=_parse_fraction, metavar="RATE", help="Confidence level of the bounds.")
    ] = DEFAULT_CONFIDENCE,
    out: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="Write a calibrated copy here, and leave MODEL unchanged.")
    ] = None,
    unproven: Annotated[
        bool, typer.Option("--unproven", help="Store the thresholds even if the data doesn't support the claim.")
    ] = False,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    side: SideOption = "val",
    rules: RulesOption = None,
    device: DeviceOption = "auto",
    fit: FitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Select the thresholds that minimize overkill subject to --max-escape, and store them in the bundle.

    If the data doesn't support that limit, nothing is stored and the exit status is 1.
    """
    if confidence < 0.5:
        raise ConfigError(f"--confidence must be at least 0.5, got {confidence:g}", hint="0.95 is typical")
    path = locate_model(model)
    if out:
        check_destination(out)
    elif path.is_file() or is_bundled_model(path):
        raise ConfigError(
            "cannot store thresholds in a model file or a bundled model", path=model, hint="pass --out BUNDLE"
        )
    dataset = load_eval_dataset(data, split, good or (), parts, side, by_part=True)
    check_defective_part_count(dataset, max_escape, confidence)
    bundle = open_model_for_dataset(model, dataset)
    if out and (out / MANIFEST_FILE).exists():
        existing_bundle = Bundle.open_directory(out)
        if existing_bundle.contents.calibration and existing_bundle.checksum != bundle.checksum:
            raise ConfigError(
                "contains a different calibrated model", path=out, hint="pass another --out, or delete it"
            )
    calibration = calibrate_thresholds(
        Evaluator(bundle, dataset, DetectorOptions(device, fit, rules)), max_escape, confidence
    )
    stored_path = None
    if calibration.supported or unproven:
        output_bundle = bundle.copy_to_directory(out) if out else bundle
        stored_path = str(
            output_bundle.save_thresholds(list(calibration.thresholds.values()), asdict(calibration)).path
        )
    if as_json:
        rates = {"escape_rate": calibration.escapes.rate, "overkill_rate": calibration.overkill.rate}
        print(json.dumps({"bundle": stored_path, **rates, **asdict(calibration)}))
    else:
        _print_calibration(calibration, bundle.manifest.thresholds)
        if stored_path:
            print(f"Stored in {stored_path}")
    if not stored_path:
        raise DataError(
            f"the data does not support --max-escape {max_escape:g}, so nothing is stored",
            path=data,
            hint="add parts, raise --max-escape, or store these thresholds with --unproven",
        )


def _print_calibration(calibration: Calibration, old_thresholds: list[float]) -> None:
    pairs = zip(calibration.thresholds.items(), old_thresholds, strict=True)
    print_table(
        ["Class", "Previous", "Threshold"],
        [[name, f"{old_threshold:.3f}", f"{new_threshold:.3f}"] for (name, new_threshold), old_threshold in pairs],
    )
    for title, category, rate in [
        ("Escapes", "defective", calibration.escapes),
        ("Overkill", "good", calibration.overkill),
    ]:
        if rate.parts:
            print(
                f"{title}: {rate.failed} of {rate.parts} {category} parts ({rate.rate:.1%}); "
                f"at most {rate.bound_percentage}, with {calibration.confidence * 100:g}% confidence"
            )
    verb = "supports" if calibration.supported else "does NOT support"
    print(
        f"The data {verb} the claim of at most {calibration.max_escape * 100:g}% escapes.", *calibration.notes, sep="\n"
    )
