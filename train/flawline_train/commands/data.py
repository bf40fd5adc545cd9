"""`flawline data`: validate and split a dataset."""

import json
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from flawline.commands.options import JsonOption
from flawline.errors import ConfigError, DataError
from flawline.images import is_image_name, write_image
from flawline.imaging.geometry import parse_size
from flawline_kernels.cache import get_cache_directory
from flawline_train.commands.options import (
    BitDepthOption,
    DataArgument,
    GoodOption,
    PartsOption,
    SplitOption,
)
from flawline_train.commands.printing import print_table
from flawline_train.commands.synth import simulate_dataset, synthesize_dataset
from flawline_train.data.csv_files import write_split_csv
from flawline_train.data.file_index import CONTACT_SHEET_NAME
from flawline_train.data.loader import collect_training_diagnostics, report_diagnostics
from flawline_train.data.splits import scan_and_split_dataset
from flawline_train.data.validation.contact_sheet import draw_contact_sheet
from flawline_train.data.validation.diagnostics import Diagnostic
from flawline_train.data.validation.scan import DatasetScan
from flawline_train.data.validation.statistics import audit_dataset

_MAX_PRINTED_PER_CATEGORY = 5  # errors are exempt

app = typer.Typer(help="Validate, split and generate datasets.", no_args_is_help=True, add_completion=False)


@app.command("check")
def check_dataset(
    data: DataArgument,
    split: SplitOption = None,
    good: GoodOption = None,
    parts: PartsOption = None,
    bit_depth: BitDepthOption = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="640|WxH", help="Input size at which box sizes are checked.", show_default="as in train"),
    ] = None,
    sheet: Annotated[
        Path | None,
        typer.Option(metavar="PNG", help="Output path of the contact sheet.", show_default="in the cache directory"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Report class counts, box sizes and diagnostics, and write a contact sheet.

    The exit status is 0 if the dataset can be used for training.
    """
    input_size = parse_size(size) if size else None
    if sheet and not is_image_name(sheet):
        raise ConfigError("not an image file name", path=sheet, hint="pass a .png or .jpg path to --sheet")
    scan = scan_and_split_dataset(data, split, good or (), parts, bit_depth)
    statistics, diagnostics = audit_dataset(scan, input_size)
    statistics["sheet"] = _write_contact_sheet(scan, sheet)
    if as_json:
        print(json.dumps(statistics | {"problems": list(map(asdict, diagnostics))}, default=str))
    else:
        _print_report(statistics, diagnostics)
    if not statistics["trainable"]:
        errors = [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]
        raise DataError(
            "can't be used for training", path=data, hint=f"fix {len(errors)} error(s), starting with {errors[0]}"
        )


@app.command("split")
def split_dataset(
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="CSV", help="New output file, to pass to --split and --parts.")],
    good: GoodOption = None,
    parts: PartsOption = None,
) -> None:
    """Write a train/val split in which all images of a part share a split. The dataset's own split is ignored."""
    if out.exists():
        raise ConfigError("already exists, and may be a trained model's split", path=out, hint="specify a new file")
    scan = scan_and_split_dataset(data, None, good or (), parts, use_dataset_split=False)
    report_diagnostics(collect_training_diagnostics(scan))
    rows = [
        (sample, split) for split in ("train", "val") for sample in scan.build_samples(scan.get_usable_records(split))
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    write_split_csv(out, scan.root, rows)
    for split, image_count in Counter(split for _, split in rows).items():
        print(
            f"{split}: {image_count} images of {len({record.part for record in scan.get_usable_records(split)})} parts"
        )
    print(out)


app.command("synth")(synthesize_dataset)
app.command("simulate")(simulate_dataset)


def _write_contact_sheet(scan: DatasetScan, path: Path | None) -> Path | None:
    if path and path.exists() and _is_dataset_file(scan, path):
        raise ConfigError("is an image of the dataset", path=path, hint="pass a different path to --sheet")
    if not scan.get_usable_records():
        return None
    path = path or get_cache_directory("sheets") / f"{scan.root.name}-{CONTACT_SHEET_NAME}"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_image(path, draw_contact_sheet(scan.build_samples(scan.get_usable_records()), scan.classes, scan.bit_depth))
    return path


def _is_dataset_file(scan: DatasetScan, path: Path) -> bool:
    """Return True if `path`, with symlinks resolved, is one of the dataset's images or masks."""
    real_path, root = path.resolve(), scan.root.resolve()
    is_under_root = real_path.is_relative_to(root) and real_path != root / CONTACT_SHEET_NAME
    return is_under_root or any(real_path == record.path.resolve() for record in scan.records)


def _print_report(statistics: dict[str, Any], diagnostics: list[Diagnostic]) -> None:
    summary = "{format}: {images} images ({good} good, {left_out} skipped) of {parts} parts".format(**statistics)
    print(f"{summary}, {'color' if statistics['channels'] == 3 else 'grayscale'}, {statistics['bit_depth']} bits")
    split_sizes = ", ".join(f"{split} {count}" for split, count in statistics["sides"].items())
    leakage = "" if statistics["leak"] is None else f"; {statistics['leak']:.1%} of val shows a part that is in train"
    print(f"Split ({'predefined' if statistics['split'] == 'given' else 'generated'}): {split_sizes}{leakage}")
    print_table(
        ["Class", "Boxes", "Min px", "Median px", "Max px"],
        [
            [name, count, *(f"{length:.0f}" for length in statistics["box_sizes"].get(name, []))]
            for name, count in statistics["classes"].items()
        ],
    )
    for (severity, _), group in groupby(diagnostics, lambda diagnostic: (diagnostic.severity, diagnostic.kind)):
        entries = list(group)
        printed_entries = entries if severity == "error" else entries[:_MAX_PRINTED_PER_CATEGORY]
        print(*(f"{severity}: {diagnostic}" for diagnostic in printed_entries), sep="\n")
        if omitted_count := len(entries) - len(printed_entries):
            print(f"{severity}: {omitted_count} more of this type; --json lists all")
    if statistics["sheet"]:
        print(f"Contact sheet: {statistics['sheet']}")
    if statistics["trainable"]:
        has_errors = any(diagnostic.severity == "error" for diagnostic in diagnostics)
        print("The dataset can be used for training" + (": all errors are in the test split." if has_errors else "."))
