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
        api.Format, typer.Option(help="The output format. darknet needs a network from a .cfg.")
    ] = "onnx",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output folder. Default: the checkpoint's folder."),
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check the ONNX model on this image. Default: a dataset image."
        ),
    ] = None,
) -> None:
    """Export a trained detector for use in other programs."""
    files = api.export(run, format=format, out=out, image=image)
    checked = "; onnxruntime and PyTorch give the same detections" if format == "onnx" else ""
    Terminal(sys.stderr).status(f"wrote {', '.join(map(str, files))}{checked}")
