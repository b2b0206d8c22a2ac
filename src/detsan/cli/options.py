"""Options and endings that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from detsan.errors import DetsanError
from detsan.findings import Report

Select = Annotated[
    list[str] | None,
    typer.Option(metavar="RULES", help="Report only these rules: names, or prefixes such as box."),
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="RULES", help="Never report these rules.")
]
ReportFile = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Write the findings here as JSON."),
]
Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")
]
DatasetFormat = Annotated[
    Literal["coco", "yolo", "voc", "masks"] | None,
    typer.Option(help="The annotation format. By default it is detected."),
]
MaskReading = Annotated[
    Literal["instances", "classes", "components"] | None,
    typer.Option(help="What the values in a PNG mask mean."),
]
IgnoreMasks = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Masks named after their images: non-zero is unknown."),
]
ExitZero = Annotated[
    bool, typer.Option("--exit-zero", help="Exit 0 even where a finding is an error.")
]


@contextmanager
def reporting(path: Path | None) -> Iterator[Report]:
    """Yield a report to fill, and write it to `path` however the block ends."""
    report = Report()
    if path:
        report.write(path)  # learn now, not hours later, that it cannot be written
    try:
        yield report
    except DetsanError as error:
        report.summary["failure"] = str(error)
        raise
    finally:
        if path:
            report.write(path)
