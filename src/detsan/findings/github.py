"""CI workflow commands: writing GitHub's annotations, and keeping other text from being one."""

import re

from detsan.findings.finding import Finding

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_TEXT = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_TEXT | str.maketrans({":": "%3A", ",": "%2C"})
_COMMAND_AT_START = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
# GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[ work anywhere in a line.
_MARKER = re.compile(r"#(?=(?:vso|teamcity)?\[)(?<=##)", re.IGNORECASE)


def without_commands(text: str) -> str:
    """Escape whatever a CI runner would take for a command, since names come from users' files."""
    return _COMMAND_AT_START.sub(r"\1\\u003a", without_markers(text))


def without_markers(text: str) -> str:
    """Escape the commands that work inside a line. JSON keeps its meaning."""
    return _MARKER.sub(r"\\u0023", text)


def annotation(finding: Finding) -> str:
    place = finding.location.nearby() if finding.location else None
    properties = {"title": finding.rule, "file": place and place.file, "line": place and place.line}
    listed = ",".join(
        f"{key}={str(value).translate(_IN_PROPERTIES)}"
        for key, value in properties.items()
        if value
    )
    details = [place and place.record, *finding.samples[:1]]
    details += [f"{finding.count:,} times"] * (finding.count > 1)
    about = "; ".join(str(detail) for detail in details if detail)
    text = f"{finding.message} ({about})" if about else finding.message
    return f"::{_LEVELS[finding.severity]} {listed}::{text.translate(_IN_TEXT)}"
