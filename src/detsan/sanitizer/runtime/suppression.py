"""The comment `# detsan: ignore[rule]` on a line of the user's code."""

import linecache
import re

from detsan.findings import Location
from detsan.findings.policy import matches

_SUPPRESSION = re.compile(r"#\s*detsan:\s*ignore\b(?:\[([^\]]*)\])?")


def is_suppressed(rule: str, location: Location | None) -> bool:
    line = linecache.getline(location.file, location.line or 0) if location else ""
    comment = _SUPPRESSION.search(line)
    if comment is None:
        return False
    selectors = (comment[1] or "").replace(",", " ").split()
    return not selectors or any(matches(selector, rule) for selector in selectors)
