#!/usr/bin/env python3
"""Build a TensorRT engine: `python build_engine.py [MODEL] --fp16`. Equivalent to `flawline build`."""

import sys

if __name__ == "__main__":
    try:
        from flawline.cli import load_command, run_cli_command
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is not installed: activate .venv, or run pip install ".[rtx]" here')
    run_cli_command(load_command("build"), name="build_engine.py")
