"""What detsan knows about IPython: whether it runs in a notebook, and which cell code is from."""

import linecache
import os
import re
import sys
from types import CodeType
from typing import Any

_TIMED = "<timed exec>", "<timed eval>"  # the file names of code under %%time and %time
_is_forked = False


def current_shell() -> Any:
    """Return IPython's shell, or None if this process has none."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find and find()


def can_display() -> bool:
    """Whether this process can show HTML. A forked worker cannot use its parent's connection."""
    return not _is_forked and hasattr(current_shell(), "kernel")


def place_in_source(code: CodeType, line: int) -> tuple[str, int, str]:
    """Return the file, the line and the function.

    A cell is named "Cell In[3]", and linecache knows that name.
    """
    file, function = code.co_filename, code.co_name
    if not (history := getattr(current_shell(), "history_manager", None)):
        return file, line, function
    if function.startswith("<cell line"):  # in IPython 7
        function = "<module>"
    is_timed, source = file in _TIMED and function == "<module>", _source_of_cell(file)
    # Only IPython 8 and later tell a cell's number, so it is found by its source.
    for number in reversed(range(len(history.input_hist_raw) if is_timed or source else 0)):
        raw, parsed = history.input_hist_raw[number], history.input_hist_parsed[number]
        if is_timed and (magic := re.search(r"%(%?)time\b", raw)):
            above = raw.count("\n", 0, magic.start()) + len(magic[1])
            return _cell_name(number, raw), line + above, function
        if source and parsed.strip() == source.strip():
            return _cell_name(number, source), line, function
        if source and raw.startswith("%%") and raw.partition("\n")[2].strip() == source.strip():
            return _cell_name(number, raw), line + 1, function  # as under %%capture
    return file, line, function


def _source_of_cell(file: str) -> str:
    """Return "" for a real file. IPython 7 lists its cells, and later ones give them no date."""
    entry: Any = linecache.cache.get(file, ())
    is_listed = file in getattr(linecache, "_ipython_cache", ())
    return "".join(entry[2]) if len(entry) > 1 and (is_listed or entry[1] is None) else ""


def _cell_name(number: int, source: str) -> str:
    name = f"Cell In[{number}]"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return name


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
