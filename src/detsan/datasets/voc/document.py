"""Parses one Pascal VOC XML file."""

import re
from dataclasses import dataclass, field
from unicodedata import normalize
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, name_of
from detsan.datasets.limits import MAX_XML_BYTES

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


@dataclass
class Document:
    file_name: str = ""
    size_hw: tuple[float | None, float | None] = (None, None)
    objects: list[VocObject] = field(default_factory=list)
    problems: list[tuple[str, int | None]] = field(default_factory=list)  # message and line


def read_document(listing: Listing, file: str) -> Document | None:
    """Parse one file. Return None for valid XML that is not a VOC annotation."""
    try:
        # The text is already decoded, and the declared encoding is often wrong after editing.
        content = _DECLARATION.sub(r"\1", text.read_text(listing.root / file, MAX_XML_BYTES))
        root = ElementTree.fromstring(content)
    except ParseError as error:
        return Document(problems=[(f"the XML is broken: {error}", error.position[0])])
    except DefusedXmlException:
        return Document(problems=[("the XML declares entities, which are not expanded", None)])
    except text.UnreadableFileError as error:
        return Document(problems=[(f"{name_of(file)} {error.problem}", None)])
    if root.tag != "annotation":
        return None

    size_hw = (_side(root, "height"), _side(root, "width"))
    document = Document(name_of(as_posix(root.findtext("filename", ""))), size_hw)
    lines = _lines_of_objects(content)
    for position, (element, line) in enumerate(zip(root.iter("object"), lines, strict=False)):
        try:
            document.objects.append(_parse_object(element, position, line))
        except ValueError as error:
            document.problems.append((str(error), line))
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
        raise ValueError("an object has no <name>")
    if element.find("bndbox") is None:
        raise ValueError(f"the object {text.quoted(name)} has no <bndbox>")
    box = tuple(_corner(element, tag) for tag in CORNERS)
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return VocObject(normalize("NFC", name), box, difficult, position, line)


def _corner(element: Element, tag: str) -> float:
    if not (written := element.findtext(f"bndbox/{tag}", "").strip()):
        raise ValueError(f"a box has no <{tag}>")
    try:
        return float(written)
    except ValueError:
        cause = "has a decimal comma" if re.fullmatch(r"-?\d+,\d+", written) else "is not a number"
        raise ValueError(f"<{tag}> {text.quoted(written)} {cause}") from None
