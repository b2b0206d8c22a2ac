"""The command line. It parses, calls `detsan.api` and renders; each command has its own file.

Commands import the API inside their functions, which keeps `detsan --help` quick.
"""

import sys
from typing import Annotated

import typer

from detsan import __version__
from detsan.cli import check, demo, evaluate, explain, export, fix, predict, replay, run, train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(replay.replay)
app.command()(check.check)
app.command()(fix.fix)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(export.export)
app.command()(explain.explain)
app.command()(demo.demo)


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
        from detsan.cli.failures import report_failure

        sys.exit(report_failure(error))
