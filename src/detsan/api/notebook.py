"""The IPython extension: `%load_ext detsan`, and the magic `%detsan`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from detsan.api.extras import require_train_extra
from detsan.errors import DetsanError
from detsan.findings import Report
from detsan.findings.terminal import Terminal
from detsan.sanitizer.runtime.imports import own_imports

if TYPE_CHECKING:
    from detsan.sanitizer.notebook import NotebookWatcher

_watcher: "NotebookWatcher | None" = None


def load(shell: Any) -> None:
    _watch(shell)
    shell.register_magic_function(wraps(_magic)(partial(_magic, shell)), magic_name="detsan")


def unload() -> None:
    global _watcher
    if _watcher:
        _watcher.close()
        _watcher = None


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide a command of our own from the extension, which would take it for the user's code."""
    with _watcher.standing_aside() if _watcher else nullcontext():
        yield


def _watch(shell: Any, **options: Any) -> None:
    global _watcher
    require_train_extra("%load_ext detsan", ("torch",))
    with own_imports():
        from detsan.api.watching import choose_settings
        from detsan.sanitizer.notebook import NotebookWatcher
        from detsan.sanitizer.session import Session

    settings = choose_settings(**options)
    if _watcher:
        _watcher.use(settings)
    elif Session.active:
        Terminal(sys.stderr).status("this process is already watched, with that run's settings")
    else:
        _watcher = NotebookWatcher(shell, settings)


def _magic(shell: Any, line: str) -> Report | None:
    """Return the latest cell's report. With options, watch the next cells with those instead."""
    if not line.strip():
        return _watcher.report if _watcher else None
    parser = argparse.ArgumentParser("%detsan", add_help=False, exit_on_error=False)
    for rules in "--select", "--ignore":
        parser.add_argument(rules, action="append")
    for choice in "--on-error", "--checks":
        parser.add_argument(choice)
    for name in "bundles", "check-annotations":
        parser.add_argument(
            f"--no-{name}", dest=name.replace("-", "_"), action="store_const", const=False
        )
    usage = " ".join(parser.format_usage().split())
    try:
        options, unknown = parser.parse_known_args(line.split())
    except argparse.ArgumentError as error:
        raise DetsanError(f"{error}; {usage}") from None
    if unknown:
        raise DetsanError(f"%detsan has no option {unknown[0]}; {usage}")
    _watch(shell, **vars(options))
    return None
