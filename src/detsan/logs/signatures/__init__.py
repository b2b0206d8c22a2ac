"""The messages that `detsan explain` knows. The first that matches a line wins."""

from detsan.logs.signatures import data, indices, numerics, processes, setup
from detsan.logs.signatures.numerics import LOST_LOSS
from detsan.logs.signatures.signature import Cause, Role, Signature

__all__ = ["LOST_LOSS", "SIGNATURES", "Cause", "Role", "Signature", "recognise"]

SIGNATURES = [
    signature
    for group in (setup, indices, numerics, data, processes)
    for signature in group.SIGNATURES
]
_WORDINGS = [(w.longest_literal, w, s) for s in SIGNATURES for w in s.wordings]


def recognise(text: str) -> tuple[Signature | None, dict[str, float]]:
    """The line's signature, and the numbers that it names."""
    for literal, wording, signature in _WORDINGS:
        if literal in text and (numbers := wording.numbers_in(text)) is not None:
            return signature, numbers
    return None, {}
