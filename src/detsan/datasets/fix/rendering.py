"""Formats changes for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import dedent

from detsan.datasets.formats.editing.edits import CHANGE_LIST, Change, Difference
from detsan.findings import Location

_MAX_LISTED = 10
_MAX_LINE_LENGTH = 200


def listed(changes: Sequence[Change]) -> Iterator[str]:
    """Yield the first few changes of each kind."""
    for headline, group in _grouped(changes):
        yield headline
        yield from (f"  {_describe(change)}" for change in group[:_MAX_LISTED])
        if len(group) > _MAX_LISTED:
            yield f"  and {len(group) - _MAX_LISTED:,} more; see {CHANGE_LIST}"
        yield ""


def as_diff(changes: Sequence[Change]) -> Iterator[str]:
    """Yield every change with its text, by record, since a COCO file is often one line."""
    for headline, group in _grouped(changes):
        yield headline
        for change in group:
            yield f"  {_describe(change)}"
            file = change.location.file
            for difference in change.differences:
                if difference.before is not None and difference.file != file:
                    yield f"    in {Location(file := difference.file, difference.line)}"
                yield from (f"    {line}" for line in _lines(difference))
        yield ""


def _grouped(changes: Sequence[Change]) -> Iterator[tuple[str, list[Change]]]:
    groups = defaultdict(list)
    for change in changes:
        groups[change.safe, change.rule, change.action].append(change)
    for (safe, rule, action), group in groups.items():
        repeats = f" ({len(group):,} times)" if len(group) > 1 else ""
        yield f"{'fix' if safe else 'unsafe-fix'}[{rule}]: {action}{repeats}", group


def _describe(change: Change) -> str:
    # A COCO record does not show the name of its image.
    image = f" ({change.image})" if change.image and change.location.record else ""
    return f"{change.location}{image}: {change.reason}"


def _lines(difference: Difference) -> Iterator[str]:
    if difference.removed or difference.moved_to:
        yield f"- the file {difference.file}"
    if difference.moved_to:
        yield f"+ the file {difference.moved_to}"
    for sign, text in (("-", difference.before), ("+", difference.after)):
        for line in dedent((text or "").lstrip(",").expandtabs(2)).strip("\r\n").splitlines():
            ending = " ..." if len(line) > _MAX_LINE_LENGTH else ""
            yield f"{sign} {line[:_MAX_LINE_LENGTH]}{ending}"
