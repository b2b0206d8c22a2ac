"""Parses one Pascal VOC XML file."""

import re
from dataclasses import dataclass, field
from unicodedata import normalize
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, name_of
from detsan.datasets.limits import MAX_XML_BYTES
from detsan.datasets.text import InvalidRecordError

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DECLARATION = re.compile(r"\A(\s*)<\?xml[^>]*\?>")
_OBJECT_OR_COMMENT = re.compile(r"<!--.*?-->|(<object[\s>/])", re.DOTALL)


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


def read_document(listing: Listing, file: str) -> Document | None:
    """Parse one file. Return None for valid XML that is not a VOC annotation."""
    try:
        # The text is already decoded, and the declared encoding is often wrong after editing.
        content = _DECLARATION.sub(r"\1", text.read_text(listing.root / file, MAX_XML_BYTES))
        root = ElementTree.fromstring(content)
    except ParseError as error:
        cause, message = f"xml-error-{error.code}", f"the XML is broken: {error}"
        return Document(problems=[Problem(cause, message, error.position[0])])
    except DefusedXmlException:
        message = "the XML declares entities, which are not expanded"
        return Document(problems=[Problem("xml-entities", message)])
    except text.UnreadableFileError as error:
        return Document(problems=[Problem(error.cause, f"{name_of(file)} {error.problem}")])
    if root.tag != "annotation":
        return None

    size_hw = (_side(root, "height"), _side(root, "width"))
    document = Document(name_of(as_posix(root.findtext("filename", ""))), size_hw)
    lines = _lines_of_objects(content)
    for position, (element, line) in enumerate(zip(root.iter("object"), lines, strict=False)):
        try:
            document.objects.append(_parse_object(element, position, line))
        except InvalidRecordError as error:
            document.problems.append(Problem(error.cause, error.message, line))
    return document


def _lines_of_objects(content: str) -> list[int]:
    """Return the line of each <object>. ElementTree does not keep line numbers."""
    lines, line, offset = [], 1, 0
    for match in _OBJECT_OR_COMMENT.finditer(content):
        if match[1]:
            line, offset = line + content.count("\n", offset, match.start()), match.start()
            lines.append(line)
    return lines


def _side(root: Element, side: str) -> float | None:
    try:
        return float(root.findtext(f"size/{side}", ""))
    except ValueError:
        return None


def _parse_object(element: Element, position: int, line: int) -> VocObject:
    if not (name := element.findtext("name", "").strip()):
        raise InvalidRecordError("missing-name", "an object has no <name>")
    if element.find("bndbox") is None:
        raise InvalidRecordError(
            "missing-bndbox", f"the object {text.quoted(name)} has no <bndbox>"
        )
    box = tuple(_corner(element, tag) for tag in CORNERS)
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return VocObject(normalize("NFC", name), box, difficult, position, line)


def _corner(element: Element, tag: str) -> float:
    if not (written := element.findtext(f"bndbox/{tag}", "").strip()):
        raise InvalidRecordError(f"missing-{tag}", f"a box has no <{tag}>")
    try:
        return float(written)
    except ValueError:
        value = f"<{tag}> {text.quoted(written)}"
        if re.fullmatch(r"-?\d+,\d+", written):
            raise InvalidRecordError("decimal-comma", f"{value} has a decimal comma") from None
        raise InvalidRecordError("not-a-number", f"{value} is not a number") from None
