"""The `flawline` command. Each subcommand is an entry point, imported only when it runs."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from flawline.errors import FlawlineError

Command = Callable[..., Any] | typer.Typer


def load_command(name: str) -> Command:
    return metadata.entry_points(group="flawline.commands")[name].load()


def run_cli_command(command: Command, args: Sequence[str] | None = None, name: str | None = None) -> None:
    """Run a function or Typer group as a program, and exit. A `FlawlineError` or `OSError` prints one line."""
    if isinstance(command, typer.Typer):
        app = command
    else:
        app = typer.Typer(add_completion=False)
        app.command()(command)
    try:
        typer.main.get_command(app).main(args, prog_name=name)
    except (FlawlineError, OSError) as error:
        report_error(error)
        sys.exit(1)


def report_error(error: Exception) -> None:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    print("error:", " ".join(message.splitlines()), file=sys.stderr)


def _print_version(requested: bool) -> None:
    if requested:
        print("flawline", metadata.version("flawline"))
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Detect surface defects on a production line: train, export, and report one verdict for each part."""


def main() -> None:
    # Suppress decoder warnings, so that a corrupt image produces a single error line.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    warnings.filterwarnings("ignore", module="PIL")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may not cover a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    command_names = sorted(metadata.entry_points(group="flawline.commands").names)
    first_argument = sys.argv[1] if len(sys.argv) > 1 else ""
    app = typer.Typer(add_completion=False, no_args_is_help=True, callback=_handle_global_options)
    for name in (
        [first_argument] if first_argument in command_names else [] if first_argument == "--version" else command_names
    ):
        try:
            command = load_command(name)
        except FlawlineError as error:
            command = _build_unavailable_command(error)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    run_cli_command(app, name="flawline")


def _build_unavailable_command(error: FlawlineError) -> Command:
    """Return a placeholder command that raises `error`, so that a missing extra doesn't break the command list."""
    app = typer.Typer(context_settings={"ignore_unknown_options": True})

    @app.callback(invoke_without_command=True, help="Requires an extra that is not installed.")
    def raise_error(arguments: Annotated[list[str] | None, typer.Argument(hidden=True)] = None) -> None:
        raise error

    return app
