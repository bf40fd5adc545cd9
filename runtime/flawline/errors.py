"""Exception types. Each message is one line that names the file or value, the cause and the remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from pydantic import ValidationError


class FlawlineError(Exception):
    """Base of every error that flawline raises for invalid arguments, files or set-up.

    The message is "path: reason; hint". Code reads these attributes, and never the message.

    Attributes:
        reason: What is wrong, with the offending value.
        path: The file or directory that it concerns, or None.
        hint: How to fix it, or None.
    """

    def __init__(self, reason: str, *, path: str | os.PathLike[str] | None = None, hint: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.path, self.hint = reason, path, hint

    def __str__(self) -> str:
        prefix = "" if self.path is None else f"{self.path}: "
        return prefix + self.reason + (f"; {self.hint}" if self.hint else "")

    def with_path(self, path: str | os.PathLike[str]) -> Self:
        """Return a copy that names `path`. A path that this error already has becomes part of the reason."""
        reason = self.reason if self.path is None else f"{self.path}: {self.reason}"
        return type(self)(reason, path=path, hint=self.hint)


class ConfigError(FlawlineError):
    """An argument or setting is invalid."""


class FrameError(FlawlineError):
    """An image file or array can't be inspected."""


class ModelError(FlawlineError):
    """A checkpoint, bundle, ONNX file or engine can't be used."""


class ParityError(ModelError):
    """A backend failed the parity check: its outputs on the golden frames differ from the FP32 reference's."""


class DataError(FlawlineError):
    """A data set can't be used."""


class BackendError(FlawlineError):
    """A device or inference library failed."""


class MissingExtraError(FlawlineError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `MissingExtraError` that names the pip `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed", hint=f'run pip install ".[{extra}]" in the flawline checkout'
        ) from error


def format_validation_error(error: "ValidationError") -> str:
    """Format `error` as one line that lists each invalid key with its reason."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")]))
        for item in error.errors()
    )
