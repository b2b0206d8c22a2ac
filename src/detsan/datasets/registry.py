"""What a format provides, and the lookup of each format's reader."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import get_args

from detsan.datasets.folders import Listing
from detsan.datasets.table import Dataset, MaskReading
from detsan.formats import Format


class Rank(IntEnum):
    """If a folder holds several formats, the lowest rank is read. A tie needs `--format`."""

    EXPORT = 0  # made for training, often from files of a higher rank
    MASKS = 1  # they often come with an export, which also names the classes
    ORIGINAL = 2  # a labelling tool's own files, or a table


@dataclass(frozen=True)
class Source:
    """What to read: the files under a root, and those of them that `Reader.find` chose."""

    listing: Listing
    files: list[str]
    masks: MaskReading | None = None
    every_version: bool = False  # as in `read_dataset`


@dataclass(frozen=True)
class Reader:
    title: str  # for messages
    rank: Rank
    find: Callable[[Listing], list[str]]  # the files in this format, judged by their first bytes
    read: Callable[[Source], Dataset]
    suffixes: tuple[str, ...] = ()  # of a file that may be given instead of a folder
    read_file: Callable[[Path], Dataset] | None = None  # for such a file, if it says where data is


def readers() -> dict[Format, Reader]:
    return {
        name: import_module(f"detsan.datasets.formats.{name.replace('-', '_')}.reader").READER
        for name in get_args(Format)
    }
