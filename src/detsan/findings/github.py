"""Formatting findings as GitHub Actions annotations, which appear beside the lines of a diff."""

from detsan.findings.finding import Finding

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_TEXT = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_TEXT | str.maketrans({":": "%3A", ",": "%2C"})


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
