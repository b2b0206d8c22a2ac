"""Parses XML with expat into elements that know their place, which ElementTree's do not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

_DECLARATION = re.compile(r"\A\s*<\?xml[^>]*\?>")


class InvalidXmlError(ValueError):
    def __init__(self, cause: str, message: str, line: int) -> None:
        super().__init__(cause, message, line)
        self.cause, self.message, self.line = cause, message, line


@dataclass(slots=True, eq=False)
class XmlElement:
    """An element. Its offsets count bytes of UTF-8, and the inner ones exclude the tags."""

    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    line: int = 0
    start: int = 0
    inner_start: int = 0
    inner_end: int = 0
    end: int = 0
    text: str = ""  # before the first child
    children: list["XmlElement"] = field(default_factory=list)

    def find(self, *path: str) -> "XmlElement | None":
        if not path:
            return self
        found = (child.find(*path[1:]) for child in self.children if child.tag == path[0])
        return next(filter(None, found), None)

    def value(self, *path: str) -> str:
        """Return the stripped text at a path, or "" if there is no such element."""
        element = self.find(*path)
        return element.text.strip() if element else ""

    def walk(self, tag: str) -> Iterator["XmlElement"]:
        """Yield the elements with this tag at any depth, in document order."""
        waiting = [self]
        while waiting:
            element = waiting.pop()
            waiting += reversed(element.children)
            if element.tag == tag:
                yield element


def parse_xml(content: str) -> XmlElement:
    """Return the root element. Raises `InvalidXmlError`, also if entities are declared."""
    # The text is already decoded, and editors leave blank lines before the declaration.
    content = _DECLARATION.sub(lambda match: re.sub(r"[!-~]", " ", match[0]), content)
    try:
        return _TreeBuilder().parse(content.encode(errors="replace"))
    except expat.ExpatError as error:
        cause, message = f"xml-error-{error.code}", f"the XML is broken: {error}"
        raise InvalidXmlError(cause, message, error.lineno) from error


class _TreeBuilder:
    """Builds the elements. expat gives only a token's start, so a tag ends at the next token."""

    def __init__(self) -> None:
        self._parser = expat.ParserCreate("utf-8")
        self._above = [XmlElement("")]
        self._pieces: list[str] = []  # of the open element's text
        self._opened: XmlElement | None = None
        self._closed: XmlElement | None = None

    def parse(self, data: bytes) -> XmlElement:
        parser = self._parser
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler, parser.DefaultHandlerExpand = self._text, self._next_token
        parser.EntityDeclHandler = self._reject_entity
        try:
            parser.Parse(data, True)
        finally:
            del self._parser  # it is in a cycle with its handlers, and collection may be paused
        root = self._above[0].children[0]
        root.end = root.end or len(data)
        return root

    def _next_token(self, _: str = "") -> int:
        offset = self._parser.CurrentByteIndex
        if self._opened:
            self._opened.inner_start, self._opened = offset, None
        if self._closed:
            self._closed.end, self._closed = offset, None
        return offset

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._end_text()
        element = XmlElement(tag, attributes, self._parser.CurrentLineNumber, self._next_token())
        self._above[-1].children.append(element)
        self._above.append(element)
        self._opened = element

    def _end(self, _: str) -> None:
        self._end_text()
        element = self._above.pop()
        element.inner_end = self._next_token()
        self._closed = element

    def _text(self, text: str) -> None:
        self._next_token()
        if not self._above[-1].children and (self._pieces or not text.isspace()):
            self._pieces.append(text)

    def _end_text(self) -> None:
        if self._pieces:
            self._above[-1].text, self._pieces = "".join(self._pieces), []

    def _reject_entity(self, *_: object) -> None:
        message = "the XML declares entities, which are not expanded"
        raise InvalidXmlError("xml-entities", message, self._parser.CurrentLineNumber)
