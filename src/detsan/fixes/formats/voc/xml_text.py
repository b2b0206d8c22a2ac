"""Locates elements in XML text. ElementTree keeps no offsets, and would lose the comments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.sax.saxutils import escape, unescape

from detsan.fixes.edits import Splice

_TOKEN = re.compile(
    r"<!--.*?-->|<!\[CDATA\[.*?\]\]>|<[?!][^>]*>"
    r"""|<(?P<closing>/?)(?P<tag>[^\s/>]+)(?:"[^"]*"|'[^']*'|[^>"'])*?(?P<empty>/?)>""",
    re.DOTALL,
)


@dataclass
class Element:
    tag: str
    start: int
    inner_start: int
    inner_end: int = 0
    end: int = 0
    children: list["Element"] = field(default_factory=list)

    def find(self, *path: str) -> "Element | None":
        if not path:
            return self
        found = (child.find(*path[1:]) for child in self.children if child.tag == path[0])
        return next(filter(None, found), None)

    def walk(self, tag: str) -> Iterator["Element"]:
        """Yield the elements with this tag at any depth, in document order."""
        waiting = [self]
        while waiting:
            element = waiting.pop()
            waiting += reversed(element.children)
            if element.tag == tag:
                yield element


class XmlText:
    """An XML file's text and its elements. `root` has no children if the tags are unbalanced."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self._text = file, text
        self.root = _parse(text) or Element("", 0, 0)

    def value(self, element: Element | None) -> str:
        inner = self._text[element.inner_start : element.inner_end] if element else ""
        return unescape(inner.strip(), {"&quot;": '"', "&apos;": "'"})

    def set(self, element: Element, value: object) -> Splice:
        """Replace an element's value, keeping the whitespace around it."""
        inner = self._text[element.inner_start : element.inner_end]
        written = escape(str(value))
        if inner.strip():
            written = inner.replace(inner.strip(), written, 1)
        empty = element.end == element.inner_start
        opening = f"<{element.tag}>" if empty else self._text[element.start : element.inner_start]
        return Splice(self.file, element.start, element.end, f"{opening}{written}</{element.tag}>")

    def delete(self, element: Element) -> Splice:
        """Remove an element, and its lines too if nothing else is on them."""
        start = self._text.rfind("\n", 0, element.start) + 1
        end = self._text.find("\n", element.end) + 1
        around = self._text[start : element.start] + self._text[element.end : end]
        if end and not around.strip():
            return Splice(self.file, start, end)
        return Splice(self.file, element.start, element.end)


def _parse(text: str) -> Element | None:
    above = [Element("", 0, 0)]
    for token in _TOKEN.finditer(text):
        if not token["tag"]:
            continue
        if not token["closing"]:
            element = Element(token["tag"], token.start(), token.end(), token.end(), token.end())
            above[-1].children.append(element)
            above += [] if token["empty"] else [element]
        elif above[-1].tag == token["tag"]:
            element = above.pop()
            element.inner_end, element.end = token.span()
        else:
            return None
    return next(iter(above[0].children), None) if len(above) == 1 else None
