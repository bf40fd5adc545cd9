"""`flawline line`."""

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flawline.cli import report_error
from flawline.commands.options import JsonOption
from flawline.detector import Detector
from flawline.errors import ConfigError
from flawline.line.config import read_config
from flawline.line.core.part import StationError
from flawline.line.service import run_line
from flawline.line.settings import DetectorSettings
from flawline.line.storage.replay import replay_stored_images


def run_line_command(
    config: Annotated[Path, typer.Argument(help="The line's TOML file.")],
    replay: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Run the stored images through MODEL, and list the verdicts that change."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a line-side station: one verdict for every part, on time. With --json, each is one line of JSON.

    SIGHUP reloads the config's model. SIGTERM or Ctrl-C finishes the open parts, then exits.
    """
    if replay is not None:
        _print_replay_changes(config, replay, as_json)
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("flawline")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logging.getLogger("pymodbus").setLevel(logging.CRITICAL)  # the PLC alarm reports the same errors, once
    try:
        run_line(config, as_json)
    except StationError as error:
        report_error(error)
        os._exit(1)  # a normal exit would join a hung backend's thread


def _print_replay_changes(config_path: Path, model: str, as_json: bool) -> None:
    settings = read_config(config_path)
    if not settings.records:
        raise ConfigError("no [records] table, so there are no stored images to replay", path=config_path)
    image_count = changed_count = 0
    with Detector(model, **settings.get_values(DetectorSettings)) as detector:
        for replayed in replay_stored_images(settings.records.folder, detector):
            image_count += 1
            changed_count += replayed.changed
            if replayed.changed:
                text = f"{replayed.part:>7}  {replayed.before} -> {replayed.after}  {replayed.image}  {replayed.reason}"
                typer.echo(json.dumps(asdict(replayed)) if as_json else text.rstrip())
    typer.echo(f"{changed_count} of {image_count} verdicts change", err=as_json)
