"""Runs `flawline` commands in the test's process."""

import json
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from flawline.cli import main


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class CommandRunner:
    """`capture` is pytest's `capsys` or `capfd`. Each method takes the arguments that follow `flawline`."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, *arguments):
        self._capture.readouterr()
        with mock.patch.object(sys, "argv", ["flawline", *map(str, arguments)]), pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *self._capture.readouterr())

    def get_stdout(self, *arguments):
        """Assert success, and return the standard output."""
        result = self.run(*arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def get_json(self, *arguments):
        """Append `--json`, assert success, and return the parsed output."""
        return json.loads(self.get_stdout(*arguments, "--json"))

    def get_error(self, *arguments):
        """Assert exit code 1 with no output but one line on standard error, and return that line."""
        result = self.run(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result
        return result.stderr
