"""Edits the elements of an XML file in its text, so that comments and spacing are kept."""

from xml.sax.saxutils import escape

from detsan.datasets.fix.edits import Splice
from detsan.datasets.xml_tree import Element, InvalidXmlError, parse_xml


class XmlText:
    """An XML file's text and its elements. `root` has no children if the XML is invalid."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self._text, self._data = file, text, text.encode(errors="replace")
        try:
            self.root = parse_xml(text)
        except InvalidXmlError:
            self.root = Element("")

    def set(self, element: Element, value: object) -> Splice:
        """Replace an element's value, keeping the whitespace around it."""
        start, inner_start, inner_end, end = self._offsets(element)
        inner, written = self._text[inner_start:inner_end], escape(str(value))
        if inner.strip():
            written = inner.replace(inner.strip(), written, 1)
        opening = f"<{element.tag}>" if end == inner_start else self._text[start:inner_start]
        return Splice(self.file, start, end, f"{opening}{written}</{element.tag}>")

    def delete(self, element: Element) -> Splice:
        """Remove an element, and its lines too if nothing else is on them."""
        start, _, _, end = self._offsets(element)
        line_start, line_end = self._text.rfind("\n", 0, start) + 1, self._text.find("\n", end) + 1
        around = self._text[line_start:start] + self._text[end:line_end]
        if line_end and not around.strip():
            return Splice(self.file, line_start, line_end)
        return Splice(self.file, start, end)

    def _offsets(self, element: Element) -> list[int]:
        """Return an element's four offsets in characters."""
        in_bytes = element.start, element.inner_start, element.inner_end, element.end
        return [len(self._data[:offset].decode()) for offset in in_bytes]
