"""The last line of a watched run or block: what was checked, assumed, and not checked."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from detsan.findings.finding import Location
from detsan.findings.wording import counted, listed

_MAX_CHANGED_FILES = 5
_MAX_SOURCES = 3


def coverage_line(summary: dict[str, Any]) -> str:
    if summary.get("processes") == 0:
        return (
            "watched no process: the command started no Python 3.10 or later that reads "
            "PYTHONPATH (python -I, -E and -S ignore it, and a container does not inherit it)"
        )
    sentences = [what_was_watched(summary)]
    if summary.get("annotations"):
        sentences.append(f"Checked the annotations in {name_sources(summary['annotations'])}")
    return ". ".join([*sentences, *caveats(summary)])


def what_was_watched(summary: dict[str, Any]) -> str:
    processes = f"{counted(summary['processes'], 'process')}, " if "processes" in summary else ""
    steps, samples = (
        counted(summary["steps"], "training step"),
        counted(summary["samples"], "sample"),
    )
    watched = f"watched {processes}{steps} and {samples}"
    if changed := summary.get("changed_files"):
        watched += f" in a rehearsal, during which {counted(len(changed), 'real file')} changed: "
        watched += listed(changed, _MAX_CHANGED_FILES)
    elif summary.get("rehearsal"):
        watched += " in a rehearsal, and kept none of its files"
    return watched


def caveats(summary: dict[str, Any]) -> list[str]:
    """Return a sentence on what was assumed and one on what was not seen, where there is any."""
    lists = {"Assumed": summary.get("assumed"), "Not seen": summary.get("not_seen")}
    return [f"{title}: {'; '.join(texts)}" for title, texts in lists.items() if texts]


def name_sources(paths: Iterable[str | PurePath]) -> str:
    return listed([Location(str(path)).nearby().file for path in paths], _MAX_SOURCES)
