"""What detsan knows about IPython: whether it runs in a notebook, and which cell code is from."""

import linecache
import os
import sys
from types import CodeType
from typing import Any

_TIMED = "<timed exec>"  # the file name of a cell under %%time
_is_forked = False


def current_shell() -> Any:
    """Return IPython's shell, or None if this process has none."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find and find()


def can_display() -> bool:
    """Whether this process can show HTML. A forked worker cannot use its parent's connection."""
    return not _is_forked and hasattr(current_shell(), "kernel")


def place_in_source(code: CodeType, line: int) -> tuple[str, int]:
    """Return the file and the line. A cell is named "Cell In[3]", and linecache knows that name."""
    file = code.co_filename
    if not (history := getattr(current_shell(), "history_manager", None)):
        return file, line
    if file == _TIMED and code.co_name == "<module>":
        return _cell_name(len(history.input_hist_raw) - 1, history.input_hist_raw[-1]), line + 1
    # Only IPython 8 and later tell a cell's number, so it is found by its source.
    entry: Any = linecache.cache.get(file, ())
    if len(entry) > 1 and entry[1] is None:  # it has no file, and so no time of modification
        source = "".join(entry[2])
        for number, text in reversed(list(enumerate(history.input_hist_parsed))):
            if text.strip() == source.strip():
                return _cell_name(number, source), line
    return file, line


def _cell_name(number: int, source: str) -> str:
    name = f"Cell In[{number}]"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return name


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
