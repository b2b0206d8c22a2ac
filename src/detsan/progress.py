"""Progress: a bar in a terminal or a notebook, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from detsan import notebooks

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_EVERY_S = 30.0


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Show a bar, and remove it at the end. Text written to `sys.stderr` appears above it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    if _has_widgets() if console.is_jupyter else console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            yield bar
    else:
        yield Progress(console=console, disable=True)


@contextmanager
def counting(
    what: str, log: Callable[[str], None] | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows `done` of `total`.

    Where there can be no bar, `log` gets a line now and then, and rich is not imported.
    """
    if not ((sys.stderr and sys.stderr.isatty()) or _has_widgets()):
        yield _logging(what, log) if log else lambda done, total: None
        return
    with progress_bar() as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _has_widgets() -> bool:
    """Whether this is a notebook in which rich can draw a bar. In any other, it warns."""
    return notebooks.can_display() and find_spec("ipywidgets") is not None


def _logging(what: str, log: Callable[[str], None]) -> Callable[[int, int], None]:
    started = logged = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal logged
        now = time.monotonic()
        if 0 < done < total and now - logged >= _LOG_EVERY_S:
            logged = now
            minutes, seconds = divmod(round((now - started) * (total - done) / done), 60)
            log(f"{what}: {done:,} of {total:,}, about {minutes}:{seconds:02} left")

    return show
