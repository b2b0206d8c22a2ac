"""The command line. It parses, calls `detsan.api` and renders.

Commands import the API inside their functions, which keeps `detsan --help` quick.
"""

import sys
import traceback
from typing import Annotated

import typer

from detsan import __version__
from detsan.cli import datasets, training, watching
from detsan.errors import DetsanError, SanitizerError, was_reported
from detsan.findings.terminal import Terminal

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings=watching.RUN_CONTEXT)(watching.run)
app.command()(watching.replay)
app.command()(datasets.check)
app.command()(datasets.fix)
app.command()(training.train)
app.command()(training.evaluate)
app.command()(training.predict)
app.command()(training.export)
app.command()(watching.explain)
app.command()(training.demo)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"detsan {__version__}")
        raise typer.Exit


@app.callback()
def _detsan(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A sanitizer for object-detector training in PyTorch."""


def main() -> None:
    try:
        # On Windows, Typer would expand *, ~ and variables, also in the arguments of a script.
        app(prog_name="detsan", windows_expand_args=False)
    except Exception as error:
        sys.exit(_report_failure(error))


def _report_failure(error: Exception) -> int:
    """Print the cause, and return the exit status: 2 for misuse or our own bug, else 1."""
    from detsan.crashlogs.exceptions import finding_for_machine, is_secondary, kinds_of
    from detsan.training.ranks import tell_parent

    terminal = Terminal(sys.stderr)
    if isinstance(error, SanitizerError):  # a rank has printed its finding
        return 1
    if finding := finding_for_machine(error):
        tell_parent(finding)
        if not was_reported(error):
            terminal.finding(finding)
        terminal.status(f"stopped by {finding.rule}")
        return 1
    if isinstance(error, DetsanError):
        terminal.failure(str(error))
        return 2
    if is_secondary(kinds_of(error), str(error)):
        reason = str(error).strip().partition("\n")[0]
        terminal.failure(f"another process of this job has ended; see its output. {reason}")
        return 1
    traceback.print_exception(error)
    terminal.failure("this is a bug in detsan; please report the traceback above")
    return 2
