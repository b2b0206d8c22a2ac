"""`detsan export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from detsan.api import export as api
from detsan.cli.options import Run
from detsan.findings.terminal import Terminal


def export(
    run: Run,
    format: Annotated[
        api.Format, typer.Option(help="darknet is for the networks that a .cfg describes.")
    ] = "onnx",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, beside the checkpoint.")
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check the ONNX model on this. By default, on the run's own data."
        ),
    ] = None,
) -> None:
    """Write a trained detector for other programs."""
    files = api.export(run, format=format, out=out, image=image)
    checked = "; onnxruntime finds what PyTorch finds" if format == "onnx" else ""
    Terminal(sys.stderr).status(f"wrote {', '.join(map(str, files))}{checked}")
