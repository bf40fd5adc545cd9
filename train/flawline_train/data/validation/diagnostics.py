"""Dataset diagnostics, located by file and line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flawline.errors import DataError

Severity = Literal["error", "warning", "mended"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "mended")


@dataclass(frozen=True)
class Diagnostic:
    """One diagnostic. The field names, and the values of `severity` and `kind`, are JSON output.

    An "error" stops training and evaluation, a "warning" needs review, and "mended" reports an automatic repair.
    """

    severity: Severity
    kind: str
    path: Path
    message: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}{f':{self.line}' if self.line else ''}: {self.message}"


class InvalidFileError(DataError):
    """A dataset file can't be used. `line` is the 1-based line number of the cause, if known."""

    def __init__(self, reason: str, *, path: Path, line: int | None = None, hint: str | None = None) -> None:
        super().__init__(reason, path=path, hint=hint)
        self.line = line
        self.diagnostic = Diagnostic("error", "unreadable", path, f"{reason}; {hint}" if hint else reason, line)

    def __str__(self) -> str:
        return str(self.diagnostic)
