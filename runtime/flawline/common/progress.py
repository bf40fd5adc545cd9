"""Progress bars on standard error. They are shown only on a terminal, and are cleared on completion."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


_display: "Progress | None" = None  # a terminal supports one live display, so nested tasks share it


@contextmanager
def show_progress(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of `total` steps. If `total` is None, show only the elapsed time."""
    if not (_display or sys.stderr.isatty()):
        yield lambda: None
        return
    with nullcontext(_display) if _display else _open_shared_display() as display:
        task = display.add_task(title, total=total)
        try:
            yield lambda: display.advance(task)
        finally:
            display.remove_task(task)


def track_progress[Item](items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` with a progress bar. `total` is used only if `items` has no length."""
    with show_progress(title, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def _open_shared_display() -> Iterator["Progress"]:
    global _display
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    _display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    try:
        with _display:
            yield _display
    finally:
        _display = None
