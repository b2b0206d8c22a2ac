"""`detsan predict`."""

from pathlib import Path
from typing import Annotated

import typer

from detsan.cli.options import Channels, Run


def predict(
    run: Run,
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="An image, or a folder to search.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A folder for predictions.json and the pictures.")
    ],
    min_score: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="Keep and draw only detections with at least this score. "
            "Default: keep all, as AP needs, and draw those with at least 0.5.",
        ),
    ] = None,
    channels: Channels = None,
) -> None:
    """Detect objects in images with a trained detector."""
    from detsan.api import predict as api

    api.predict(run, images, out=out, min_score=min_score, channels=channels)
