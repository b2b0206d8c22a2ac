"""Parses one Pascal VOC XML file."""

import re
from dataclasses import dataclass, field
from unicodedata import normalize

from detsan.datasets import text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import as_posix, name_of
from detsan.datasets.limits import MAX_XML_BYTES
from detsan.datasets.text import InvalidRecordError
from detsan.datasets.xml_tree import Element, InvalidXmlError, parse_xml

CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class VocObject:
    name: str
    box: tuple[float, ...]
    difficult: bool
    position: int
    line: int


@dataclass(frozen=True)
class Problem:
    """Why the file, or one object in it, cannot be read."""

    cause: str
    message: str
    line: int | None = None


@dataclass
class Document:
    file_name: str = ""
    size_hw: tuple[float | None, float | None] = (None, None)
    objects: list[VocObject] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def read_document(builder: Builder, file: str) -> Document | None:
    """Parse one file. Return None for valid XML that is not a VOC annotation."""
    try:
        root = parse_xml(builder.read_text(file, MAX_XML_BYTES))
    except InvalidXmlError as error:
        return Document(problems=[Problem(error.cause, error.message, error.line)])
    except text.UnreadableFileError as error:
        return Document(problems=[Problem(error.cause, f"{name_of(file)} {error.problem}")])
    if root.tag != "annotation":
        return None

    size_hw = (_side(root, "height"), _side(root, "width"))
    document = Document(name_of(as_posix(root.value("filename"))), size_hw)
    for position, element in enumerate(root.walk("object")):
        try:
            document.objects.append(_parse_object(element, position))
        except InvalidRecordError as error:
            document.problems.append(Problem(error.cause, error.message, element.line))
    return document


def _side(root: Element, side: str) -> float | None:
    try:
        return float(root.value("size", side))
    except ValueError:
        return None


def _parse_object(element: Element, position: int) -> VocObject:
    if not (name := element.value("name")):
        raise InvalidRecordError("missing-name", "an object has no <name>")
    if element.find("bndbox") is None:
        raise InvalidRecordError(
            "missing-bndbox", f"the object {text.quoted(name)} has no <bndbox>"
        )
    box = tuple(_corner(element, tag) for tag in CORNERS)
    difficult = element.value("difficult").lower() in ("1", "1.0", "true")
    return VocObject(normalize("NFC", name), box, difficult, position, element.line)


def _corner(element: Element, tag: str) -> float:
    if not (written := element.value("bndbox", tag)):
        raise InvalidRecordError(f"missing-{tag}", f"a box has no <{tag}>")
    try:
        return float(written)
    except ValueError:
        value = f"<{tag}> {text.quoted(written)}"
        if re.fullmatch(r"-?\d+,\d+", written):
            raise InvalidRecordError("decimal-comma", f"{value} has a decimal comma") from None
        raise InvalidRecordError("not-a-number", f"{value} is not a number") from None
