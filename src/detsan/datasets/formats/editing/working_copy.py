"""The copy that is being repaired. All writes go through here, and only to the copy's files."""

import os
import re
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from detsan.datasets.formats.editing.edits import (
    Change,
    Difference,
    Edit,
    Fix,
    Move,
    Removal,
    Splice,
)
from detsan.datasets.limits import MAX_TEXT_BYTES
from detsan.datasets.table import Texts
from detsan.decoding import UTF8, encoding_of
from detsan.errors import DetsanError
from detsan.findings import Location

ENCODING_RULE = "file-encoding"

_COMMA = re.compile(r"\s*,\s*")
_DECLARED_ENCODING = re.compile(r"""\A(\s*<\?xml[^>]*encoding=["'])(?!utf-?8["'])[\w-]+""", re.I)
_EAST_ASIAN = re.compile(r"""\s*<\?xml[^>]*encoding=["'](gb|big5|shift|euc|cp9)""", re.I)
_BARE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_BOM = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


class WorkingCopy:
    """Applies fixes to the files under `root`, and records each change."""

    def __init__(self, root: Path, files: Iterable[str], for_darknet: Iterable[str] = ()) -> None:
        self.root = root
        self.files = set(files)
        self.changes: list[Change] = []
        self._for_darknet = set(for_darknet)
        self._texts: dict[str, _PlainText] = {}
        self._line_starts: dict[str, list[int]] = {}
        self._source_lines: dict[str, list[int]] = {}  # for the files that have lost lines
        self._first_paths: dict[str, str] = {}  # for the files that have moved

    def text(self, file: str) -> str:
        """Return the text that splice offsets refer to; "" for a file that is not in the copy."""
        return self._read(file).text

    def line_span(self, file: str, line: int) -> tuple[int, int]:
        """Return the start and end offsets of a line, including its line ending."""
        starts = self._starts(file)
        return starts[line - 1], starts[line] if line < len(starts) else len(self.text(file))

    def line_removal(self, file: str, line: int) -> Splice:
        return Splice(file, *self.line_span(file, line))

    def relative(self, location: Location) -> Location:
        """Return a location with its path relative to the copy."""
        return replace(location, file=Path(os.path.relpath(location.file, self.root)).as_posix())

    def in_source(self, location: Location) -> Location:
        """Return a location with the line number it had before any lines were removed."""
        lines = self._source_lines.get(location.file, [])
        if location.line is None or location.line > len(lines):
            return location
        return replace(location, line=lines[location.line - 1])

    def first_path(self, file: str) -> str:
        """Return the path that a file had before it was moved."""
        return self._first_paths.get(file, file)

    def save_as_utf8(self, file: str) -> None:
        """Save a text file as plain UTF-8, unless it already is, or is not valid text."""
        plain = self._read(file)
        if plain.problem and not re.search("[\0\ufffd]", plain.text):
            self._save(file, plain.text)
        del self._texts[file]

    def apply(self, fixes: Iterable[Fix], image_files: Texts) -> int:
        """Apply the fixes in order, skip those that conflict, and return how many were applied.

        A skipped fix is found again in the next inspection, if it is still needed.
        """
        accepted, reservations = [], _Reservations()
        for fix in fixes:
            edits = [edit for edit in fix.edits if self._changes_something(edit)]
            if edits and reservations.reserve(fix, edits):
                image = None if fix.image is None else image_files[fix.image]
                differences = tuple(map(self._difference, edits))
                place = self.in_source(fix.location)
                self.changes.append(
                    Change(fix.rule, fix.action, fix.reason, fix.safe, place, image, differences)
                )
                accepted.append(edits)
        self._apply_edits([edit for edits in accepted for edit in edits])
        return len(accepted)

    def write(self, file: str, content: bytes) -> None:
        # In a preview the file is a link to the source, so replace it and do not write through it.
        (self.root / file).unlink(missing_ok=True)
        (self.root / file).write_bytes(content)

    def _read(self, file: str) -> "_PlainText":
        if file not in self._texts:
            path = self.root / file
            # A file that is too large for the readers is left unchanged.
            readable = file in self.files and (
                _is_json(file) or path.stat().st_size <= MAX_TEXT_BYTES
            )
            data = path.read_bytes() if readable else b""
            self._texts[file] = _read_as_plain_text(
                file, data, for_darknet=file in self._for_darknet
            )
        return self._texts[file]

    def _starts(self, file: str) -> list[int]:
        if file not in self._line_starts:
            line_ends = re.finditer("\n", self.text(file))
            self._line_starts[file] = [0, *(match.end() for match in line_ends)]
        return self._line_starts[file]

    def _changes_something(self, edit: Edit) -> bool:
        if edit.file not in self.files:
            return False
        return (
            not isinstance(edit, Splice) or self.text(edit.file)[edit.start : edit.end] != edit.text
        )

    def _difference(self, edit: Edit) -> Difference:
        if isinstance(edit, Move):
            return Difference(edit.file, moved_to=edit.target)
        if not isinstance(edit, Splice):
            return Difference(edit.file, removed=isinstance(edit, Removal))
        line = None if _is_json(edit.file) else bisect(self._starts(edit.file), edit.start)
        line = self.in_source(Location(edit.file, line)).line
        return Difference(edit.file, line, self.text(edit.file)[edit.start : edit.end], edit.text)

    def _apply_edits(self, edits: Sequence[Edit]) -> None:
        splices = defaultdict(list)
        for edit in edits:
            if isinstance(edit, Splice):
                splices[edit.file].append(edit)
            elif isinstance(edit, Removal):
                (self.root / edit.file).unlink(missing_ok=True)
                self.files.discard(edit.file)
            elif isinstance(edit, Move):
                self._move(edit)
            else:
                self.write(edit.file, edit.content())
        for file, of_file in splices.items():
            of_file.sort(key=lambda splice: (splice.start, splice.end))
            if not _is_json(file):
                self._track_removed_lines(file, of_file)
            self._save(file, _spliced(self.text(file), of_file))
        self._texts.clear()
        self._line_starts.clear()

    def _move(self, move: Move) -> None:
        if move.content:
            self.write(move.file, move.content())
        (self.root / move.target).parent.mkdir(parents=True, exist_ok=True)
        (self.root / move.file).rename(self.root / move.target)
        self.files.remove(move.file)
        self.files.add(move.target)
        self._first_paths[move.target] = self.first_path(move.file)
        if lines := self._source_lines.pop(move.file, None):
            self._source_lines[move.target] = lines

    def _save(self, file: str, text: str) -> None:
        plain = self._read(file)
        if plain.problem:
            place, differences = Location(file), (Difference(file),)
            self.changes.append(
                Change(ENCODING_RULE, plain.action, plain.problem, True, place, None, differences)
            )
        self.write(file, plain.encode(text))

    def _track_removed_lines(self, file: str, splices: Sequence[Splice]) -> None:
        starts = self._starts(file)
        lines = self._source_lines.setdefault(file, list(range(1, len(starts) + 1)))
        for splice in reversed(splices):
            lost = self.text(file).count("\n", splice.start, splice.end) - splice.text.count("\n")
            first = bisect(starts, splice.start) - 1
            del lines[first : first + max(lost, 0)]


class _Reservations:
    """The rows, images and text that the fixes accepted so far will change."""

    def __init__(self) -> None:
        self._rows: set[int | None] = set()
        self._images_left_out: set[int | None] = set()
        self._whole_files: set[str] = set()
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def reserve(self, fix: Fix, edits: Sequence[Edit]) -> bool:
        """Reserve what a fix changes, or return False if it conflicts with an earlier fix."""
        if fix.row in self._rows or fix.image in self._images_left_out:
            return False
        if any(map(self._collides, edits)):
            return False
        if fix.row is not None:
            self._rows.add(fix.row)
        if fix.leaves_out:
            self._images_left_out.add(fix.image)
        for edit in edits:
            if isinstance(edit, Splice):
                insort(self._spans[edit.file], (edit.start, edit.end))
            else:
                self._whole_files.update(_paths_of(edit))
        return True

    def _collides(self, edit: Edit) -> bool:
        spans = self._spans[edit.file]
        if not isinstance(edit, Splice):
            return not self._whole_files.isdisjoint(_paths_of(edit)) or bool(spans)
        place = bisect(spans, (edit.start, edit.end))
        return edit.file in self._whole_files or any(
            (start < edit.end and edit.start < end) or (start, end) == (edit.start, edit.end)
            for start, end in spans[max(place - 1, 0) : place + 1]
        )


def _paths_of(edit: Edit) -> list[str]:
    return [edit.file, edit.target] if isinstance(edit, Move) else [edit.file]


def _is_json(file: str) -> bool:
    """JSON is often a single line, so its records are located by id and not by line."""
    return file.lower().endswith(".json")


def _spliced(text: str, splices: Sequence[Splice]) -> str:
    pieces: list[str] = []
    offset = 0
    for splice in splices:
        pieces += filter(None, (text[offset : splice.start], splice.text))
        offset = splice.end
        if splice.item and (comma := _COMMA.match(text, offset)):
            offset = comma.end()
        elif splice.item:  # the last item of its list, so remove the comma before it
            pieces[-1] = pieces[-1].rstrip().removesuffix(",")
    return "".join([*pieces, text[offset:]])


@dataclass(frozen=True)
class _PlainText:
    file: str
    text: str
    problem: str | None  # how the file's bytes differ from this text, if they do
    codec: str  # in which to save it
    is_lossy: bool  # whether decoding lost bytes, so that only its ASCII can be trusted

    @property
    def action(self) -> str:
        """Describe what saving the file does about `problem`."""
        return "save a file as plain UTF-8" if self.codec == UTF8.name else "clean a file's text"

    def encode(self, edited: str) -> bytes:
        """Return the bytes of the edited file. Raises `DetsanError` if characters would be lost."""
        if edited.isascii() or not self.is_lossy:
            with suppress(UnicodeEncodeError):
                return edited.encode(self.codec)
        raise DetsanError(
            f"{self.file} is not valid UTF-8, and cannot be edited without changing other "
            "characters in it. Save it as UTF-8, and run the command again"
        )


def _read_as_plain_text(file: str, data: bytes, *, for_darknet: bool) -> _PlainText:
    """Decode and normalize a file, keeping its line numbers. CRLF is kept, except for Darknet.

    Ordinary loaders need UTF-8 with no BOM. But a file whose encoding is only a guess keeps that
    encoding: its bytes then stay the same even if the guess is wrong.
    """
    encoding = encoding_of(data)
    text, suffix = encoding.decode(data), file.rpartition(".")[2].lower()
    codec = encoding.name if encoding.is_guess else UTF8.name
    problem = None if encoding.name == codec else f"it is in {encoding}"
    if encoding.is_guess:  # some code pages have two codes for one character
        is_lossy = text.encode(codec, "replace") != data
    else:
        is_lossy = text.count(_UNDECODED) > data.count(_UNDECODED.encode())
    if suffix == "json":
        return _PlainText(file, text.removeprefix(_BOM), problem, codec, is_lossy)
    normalized = _BARE_CARRIAGE_RETURN.sub("\n", text.replace(_BOM, "").rstrip(_DOS_END_OF_FILE))
    if for_darknet:
        normalized = normalized.replace("\r\n", "\n")
    if normalized != text:
        problem = problem or "it has line endings or markers from another system"
    is_yaml = suffix in ("yaml", "yml")
    if is_yaml and (spaced := _with_plain_spaces(normalized, encoding.is_guess)) != normalized:
        problem = problem or "it has tabs or no-break spaces, which YAML does not allow"
        normalized = spaced
    # A few East Asian characters can be valid UTF-8 by chance, so that declaration may be right.
    may_be_right = encoding == UTF8 and (data.isascii() or _EAST_ASIAN.match(text))
    if suffix == "xml" and not (encoding.is_guess or may_be_right):
        declared = _DECLARED_ENCODING.sub(r"\1utf-8", normalized)
        if declared != normalized:
            problem = problem or "it declares an encoding that it does not have"
            normalized = declared
    return _PlainText(file, normalized, problem, codec, is_lossy)


def _with_plain_spaces(text: str, is_guess: bool) -> str:
    spaced = text.expandtabs(2)
    if not is_guess:  # in another code page, the same byte is part of a letter
        spaced = spaced.replace("\N{NO-BREAK SPACE}", " ")
    return text if spaced == text or _settings(spaced) == _settings(text) else spaced


def _settings(text: str) -> list[str] | None:
    """Return the parser's events, which expand no aliases, or None for invalid YAML."""
    try:
        return list(map(repr, yaml.parse(text, yaml.BaseLoader)))
    except yaml.YAMLError:
        return None
