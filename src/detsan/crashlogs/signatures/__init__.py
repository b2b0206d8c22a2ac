"""The table of known error messages, which `detsan explain` and the live sanitizer share."""

from collections.abc import Iterator

from detsan.crashlogs.signatures import (
    checkpoints,
    data,
    environment,
    frameworks,
    images,
    indices,
    numerics,
    processes,
)
from detsan.crashlogs.signatures.indices import index_evidence
from detsan.crashlogs.signatures.numerics import NON_FINITE_LOSS
from detsan.crashlogs.signatures.processes import WRAPPER
from detsan.crashlogs.signatures.signature import (
    Cause,
    Role,
    Signature,
    Wording,
    contains_any,
    unformatted,
)

__all__ = [
    "NON_FINITE_LOSS",
    "PHRASES",
    "SIGNATURES",
    "WRAPPER",
    "Cause",
    "Role",
    "Signature",
    "clues_in",
    "contains_any",
    "index_evidence",
    "matches_in",
    "recognize",
    "unformatted",
]

# The first match counts, so a group with exact wordings comes before one with general wordings.
SIGNATURES = [
    WRAPPER,  # first, since it takes the name of the exception that it wraps
    *checkpoints.SIGNATURES,
    *environment.DEVICES,
    *environment.LIBRARIES,
    *images.PIXELS,
    *frameworks.FRAMEWORKS,
    *frameworks.SETUP,
    *numerics.SIGNATURES,
    *indices.SIGNATURES,
    *data.SIGNATURES,
    *images.FILES,
    *processes.SIGNATURES,
]
_WORDINGS = [(w.longest_literal, w, s) for s in SIGNATURES for w in s.wordings]
_CLUES = {
    template: Wording(template)
    for signature in SIGNATURES
    for cause in signature.causes
    for template in (cause.in_log, cause.not_in_log)
    if template
}
# Every line that matches a signature or a clue contains one of these.
PHRASES = [
    "Error" if "Error" in wording.template else wording.longest_literal
    for wording in (*(w for s in SIGNATURES for w in s.wordings), *_CLUES.values())
]


def recognize(text: str) -> tuple[Signature | None, dict[str, float]]:
    """Return the first signature in the table that matches the line, and its named numbers."""
    return next(matches_in(text), (None, {}))


def matches_in(text: str) -> Iterator[tuple[Signature, dict[str, float]]]:
    """Yield the signature and the named numbers of every wording that the line contains."""
    text = unformatted(text)
    for literal, wording, signature in _WORDINGS:
        if literal in text and (numbers := wording.numbers_in(text)) is not None:
            yield signature, numbers


def clues_in(text: str) -> list[str]:
    """The causes' `in_log` and `not_in_log` wordings that the line contains."""
    return [template for template, clue in _CLUES.items() if clue.numbers_in(text) is not None]
