"""A progress bar, shown only in a terminal or a notebook."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show a bar, and remove it at the end. Text written to `sys.stderr` appears above it."""
    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True) as bar:
            yield bar
    else:
        yield Progress(console=console, disable=True)
