"""The progress bar for the commands that read a dataset."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from detsan.datasets.check import Progress


@contextmanager
def progress_bar(what: str) -> Iterator[Progress]:
    """Show a bar in a terminal or notebook. Logs and pipes get none, and skip importing rich."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
