"""Names the annotation files that are not read: other formats, other tasks and stray lists."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix
from detsan.datasets.registry import Rank, readers
from detsan.datasets.sniffing import by_folder
from detsan.datasets.table import Dataset
from detsan.errors import DetsanError
from detsan.findings import Finding, Location

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv", ".tfrecord", ".record")
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"
_UNSUPPORTED = {
    "DOTA's oriented boxes": rf"(?m)^(?:{_NUMBER} +){{8}}[^\W\d][\w-]*(?: +\d)? *$",
    "KITTI's labels": rf"(?m)^[^\W\d][\w-]*(?: +{_NUMBER}){{14,15}} *$",
    "CreateML JSON": r'"coordinates"\s*:\s*\{',
    "Supervisely JSON": r'"classTitle"\s*:',
    "a VIA 3 project": r'"vid_list"\s*:',
    "Labelbox JSON": r'"data_row"\s*:',
    "boxes with scores or in unknown columns": (
        r"(?i)\A[^\n{<]*[,;\t]\W*(bbox\w*|x_?min|x_?cent(er|re)|x\W+y)\b"
    ),
}
_FILES_TO_SNIFF = 20  # per folder
_CONVERT = "Convert it to COCO, YOLO or Pascal VOC."


def reject_unsupported(listing: Listing) -> None:
    """Raise if a file is in a format that is known but not read, or is broken JSON."""
    for files in by_folder(listing.with_suffix(*_SUFFIXES)).values():
        for file in files[:_FILES_TO_SNIFF]:
            if kind := _unsupported_kind(listing.root / file):
                raise DetsanError(
                    f"{listing.root / file} holds {kind}, which detsan does not read. {_CONVERT}"
                )


def first_json_error(listing: Listing) -> str:
    """Describe a broken JSON file, which may be why no format was recognised."""
    for file in listing.with_suffix(".json")[:_FILES_TO_SNIFF]:
        try:
            text.read_json(listing.root / file)
        except text.UnreadableFileError as error:
            return str(error)
    return ""


def with_unread_files(dataset: Dataset, listing: Listing) -> Dataset:
    """Add a note for each kind of annotation file in the folder that the dataset does not use."""
    reported = {os.path.normpath(f.location.file) for f in dataset.findings if f.location}
    used = {*dataset.sources, *dataset.lists}
    files = [
        file
        for file in listing.with_suffix(*_SUFFIXES)
        if file not in used and os.path.normpath(listing.root / file) not in reported
    ]
    notes = [
        Finding(
            "annotation-unread",
            f"passed over {_first_few(found)} ({kind})",
            location=Location(str(listing.root / found[0])),
            help=advice,
            evidence={"cause": kind},
        )
        for kind, found, advice in _classify(dataset, listing, files)
        if found
    ]
    return replace(dataset, findings=(*dataset.findings, *notes))


def _classify(
    dataset: Dataset, listing: Listing, files: list[str]
) -> Iterator[tuple[str, list[str], str]]:
    """Yield each kind of file, the files of that kind, and what to do about them."""
    if not files:
        return
    left = set(files)
    for name, reader in readers().items():
        if reader.rank != Rank.MASKS:
            found = reader.find(Listing(listing.root, [*left, *listing.images]))
            left -= set(found)
            advice = f"To read it instead, pass --format {name}."
            yield reader.title, found, "Give its path." if name == dataset.format else advice
    kinds: dict[str, list[str]] = {}
    for of_folder in by_folder(sorted(left)).values():
        for file in of_folder[:_FILES_TO_SNIFF]:
            if kind := _unsupported_kind(listing.root / file):
                kinds.setdefault(kind, []).append(file)
            elif _is_list(listing, file):
                kinds.setdefault("", []).append(file)
    advice = "To use a list as a split, name it train.txt, val.txt or test.txt, or in data.yaml."
    yield "a list of images", kinds.pop("", []), advice
    yield from ((kind, found, _CONVERT) for kind, found in kinds.items())


def _unsupported_kind(path: Path) -> str | None:
    if path.suffix.lower() in (".tfrecord", ".record"):
        return "TFRecords"
    head = text.read_head(path)
    return next((kind for kind, pattern in _UNSUPPORTED.items() if re.search(pattern, head)), None)


def _is_list(listing: Listing, file: str) -> bool:
    """Whether most of a file's first lines name images. VOC's lists per class do not count."""
    if not file.lower().endswith(".txt") or listing.is_named_after_image(file):
        return False
    lines = [line for _, line in text.numbered_lines(text.read_head(listing.root / file))[:20]]
    named = [line for line in lines if listing.is_named_after_image(as_posix(line))]
    return 2 * len(named) > len(lines)


def _first_few(files: list[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")
