"""Keeping the secrets of a command line out of the page, which people pass on."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from detsan.findings import Finding

_HIDDEN = "…"
_SECRET = re.compile(
    r"""(?:key|token|secret|passw(?:or)?d|auth|credentials?)[=\s]+["']?([^\s"'&]{6,})
    | ://[^\s/:@]*:([^\s/@]+)@""",
    re.IGNORECASE | re.VERBOSE,
)


def command_title(words: Sequence[str]) -> str:
    """The program, and the files that it is given. Any other argument could be a secret."""
    shown = words[: words.index("-m") + 2 if "-m" in words[:2] else 1]
    rest = (shlex.quote(word) if os.path.isfile(word) else _HIDDEN for word in words[len(shown) :])
    return " ".join([shlex.join(shown), *(word for word, _ in groupby(rest))])


def without_secrets(finding: Finding, words: Sequence[str]) -> Finding:
    """Hide the command's keys and passwords, which an exception's message may repeat."""
    secrets = [match[1] or match[2] for match in _SECRET.finditer(" ".join(words))]

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, _HIDDEN)
        return text

    return replace(finding, message=hide(finding.message), notes=tuple(map(hide, finding.notes)))
