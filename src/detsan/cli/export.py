"""`detsan export`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from detsan.findings.terminal import Terminal


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")
    ],
    format: Annotated[Literal["darknet"], typer.Option(help="darknet: .cfg, .weights and .names.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, beside the checkpoint.")
    ] = None,
) -> None:
    """Write a trained detector for other programs."""
    from detsan.api import export as api

    files = api.export(run, format=format, out=out)
    Terminal(sys.stderr).status(f"wrote {', '.join(map(str, files))}")
