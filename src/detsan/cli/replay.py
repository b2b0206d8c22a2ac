"""`detsan replay`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from detsan.findings.terminal import Terminal


def replay(
    bundle: Annotated[Path, typer.Argument(help="The folder shown after `saved:` in an error.")],
) -> None:
    """Show a saved error, and reproduce it on the CPU."""
    from detsan.api import replay

    result = replay.replay(bundle)
    terminal = Terminal(sys.stdout)
    terminal.finding(replace(result.finding, saved=None))
    versions = ", ".join(
        f"{name} {version}" for name, version in result.versions.items() if version
    )
    terminal.status(f"saved with {versions}")
    if result.picture:
        terminal.status(f"the sample is drawn in {result.picture}")
    verb = "reproduced on the CPU" if result.reproduced else "not reproduced"
    terminal.status(f"{verb}: {result.outcome}")
    raise typer.Exit(1)
