"""Progress bars, which are shown only in a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Show a bar, and remove it at the end. Text written to `sys.stderr` appears above it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True) as bar:
            yield bar
    else:
        yield Progress(console=console, disable=True)


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows `done` of `total`. Logs and pipes skip importing rich."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda done, total: None
        return
    with progress_bar() as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
