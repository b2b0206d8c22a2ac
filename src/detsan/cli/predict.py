"""`detsan predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from detsan.cli.options import Channels, ImageSize, Run, Tile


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
            "Default: keep all, as AP needs, and draw those that reach their class's "
            "best threshold in validation.",
        ),
    ] = None,
    channels: Channels = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    csv: Annotated[
        bool, typer.Option("--csv", help="Also write objects.csv, with a row per object.")
    ] = False,
    label_maps: Annotated[
        bool, typer.Option("--label-maps", help="Also write each image's masks as one TIFF.")
    ] = False,
    yolo: Annotated[
        bool, typer.Option("--yolo", help="Also write a YOLO text file for each image.")
    ] = False,
) -> None:
    """Detect objects in images with a trained detector."""
    flags: dict[str, Any] = dict(locals())
    from detsan.api import predict as api

    api.predict(**flags)
