"""The options and the report writing that several commands share."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from detsan.errors import DetsanError, SanitizerError
from detsan.files import is_stream
from detsan.findings import Report, counted
from detsan.findings.policy import load_config
from detsan.findings.terminal import Terminal
from detsan.formats import Format
from detsan.overwriting import REPORT, require_replaceable

Select = Annotated[
    list[str] | None,
    typer.Option(metavar="RULES", help="Report only these rules: names, or prefixes such as box."),
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="RULES", help="Never report these rules.")
]
ReviewFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="List the doubtful labels, worst first: as .csv, or as COCO .json."
    ),
]
ReportFile = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Write the findings here as JSON."),
]
Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")
]
DatasetFormat = Annotated[
    Format | None,
    typer.Option(help="The dataset's format. Default: detected from its files."),
]
MaskReading = Annotated[
    Literal["instances", "classes", "components"] | None,
    typer.Option(help="What the pixel values of a PNG mask mean."),
]
Channels = Annotated[
    str | None,
    typer.Option(
        metavar="N[,N,N]",
        help="The image channels to read, counted from 0: one as gray, or up to three as RGB.",
    ),
]
ImageSize = Annotated[
    int | None,
    typer.Option(metavar="PX", help="The longer side of the model's input: an image, or a tile."),
]
Tile = Annotated[
    int | None,
    typer.Option(
        metavar="PX",
        help="Cut images into tiles of this side, or use them whole with 0. "
        "Default: tiles, if objects would otherwise become too small.",
    ),
]
IgnoreMasks = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Folder of masks, named like their images. Non-zero pixels are ignored."
    ),
]
ExitZero = Annotated[bool, typer.Option("--exit-zero", help="Exit 0 whatever is found.")]
Strict = Annotated[
    bool | None,
    typer.Option("--strict/--no-strict", help="Exit 1 on warnings too.", show_default=False),
]


def strictness(flag: bool | None) -> str | None:
    """Return what makes warnings fail the command, in the user's words, or None."""
    if not load_config().choose("strict", flag, False):
        return None
    return "--strict" if flag else "strict = true in [tool.detsan]"


def status_for(report: Report, strict_by: str | None) -> int:
    """Return the exit status for these findings. If only strictness makes it 1, say so."""
    warnings = sum(finding.severity == "warning" for finding in report.findings)
    if report.errors or not (strict_by and warnings):
        return int(bool(report.errors))
    Terminal(sys.stderr).status(f"failed on {counted(warnings, 'warning')}, because of {strict_by}")
    return 1


@contextmanager
def reporting(path: Path | None, inputs: Iterable[object] = ()) -> Iterator[Report]:
    """Yield a report to fill, and write it to `path` even if the block raises.

    `inputs` are the other paths that the command uses.
    """
    report = Report()
    if path:
        require_replaceable(path, REPORT, inputs)
        if not is_stream(path):
            report.write(path)  # fail now, not hours later, if it cannot be written
    try:
        yield report
    except Exception as error:
        from detsan.crashlogs.exceptions import finding_for_machine

        if (
            finding := error.finding
            if isinstance(error, SanitizerError)
            else finding_for_machine(error)
        ):
            report.add_once(finding)
        elif isinstance(error, DetsanError):
            report.summary["failure"] = str(error)
        raise
    finally:
        if path:
            report.write(path)
