"""Names the classes of records that give them as numbers."""

import re

from detsan.datasets import text
from detsan.datasets.folders import Listing, name_of
from detsan.datasets.formats.reading.builder import Builder

_NAME_FILES = ("classes.txt", "labels.txt", "classes.names", "obj.names")
_CARD_NAMES = re.compile(r"class_label:\s+names:\n((?: +['\"]?\d+['\"]?: .+\n)+)")


def name_numbers(builder: Builder, listing: Listing, used: set[int]) -> dict[int, str]:
    """Return the first list of names that has all the `used` numbers, or else the numbers."""
    for file in listing.files:
        if (name := name_of(file).lower()) in (*_NAME_FILES, "readme.md"):
            head, is_card = text.read_head(listing.root / file), name == "readme.md"
            names = _from_card(head) if is_card else _from_lines(head, used)
            if used <= names.keys() and len(set(names.values())) == len(names):
                if not is_card:
                    _report_if_ambiguous(builder, file, names, used)
                return names
    return {number: str(number) for number in used}


def _report_if_ambiguous(
    builder: Builder, file: str, names: dict[int, str], used: set[int]
) -> None:
    if 0 in names and 0 not in used and not text.names_background(names[0]):
        first = min(used)
        builder.report(
            "annotation-unread",
            f"no object has class 0, and class {first} is read as {text.quoted(names[first])}; "
            f"if the classes count from 1, it is {text.quoted(names[first - 1])}",
            file,
            severity="note",
            why="A list of names does not say whether it counts from 0 or from 1.",
            help='If the classes count from 1, add a first line "background" to the list.',
        )


def _from_lines(content: str, used: set[int]) -> dict[int, str]:
    """Number the lines from 0, or from 1 if the `used` numbers fit only so."""
    names = [name for _, name in text.numbered_lines(content)]
    return dict(enumerate(names, int(0 not in used and len(names) in used)))


def _from_card(content: str) -> dict[int, str]:
    """Read the `class_label` of a Hugging Face dataset card, if it has only one."""
    if len(blocks := set(_CARD_NAMES.findall(content))) != 1:
        return {}
    pairs = re.findall(r"(\d{1,9})['\"]?: (.+)", blocks.pop())
    return {int(number): name.strip(" '\"") for number, name in pairs}
