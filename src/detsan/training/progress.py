"""A progress bar for people. Logs and pipes get none."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """While it is up, what is written to `sys.stderr` appears above it. It leaves no trace."""
    console = Console(stderr=True, soft_wrap=True)
    if console.is_terminal or console.is_jupyter:
        with Progress(console=console, transient=True) as bar:
            yield bar
    else:
        yield Progress(console=console, disable=True)
