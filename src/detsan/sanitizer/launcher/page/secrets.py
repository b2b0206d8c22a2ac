"""Keeping the secrets of a command line out of the page, which people pass on."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from detsan.findings import Finding

_HIDDEN = "…"
_NAME = r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd|auth|bearer|credentials?)(?![a-z])[\w-]*"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:^|\0)-[\w.-]*{_NAME}[=\0](?!-)([^\0]{{4,}})",  # the whole value of an option
        rf"""{_NAME}(?=["']?[=:\s\0]+["']?(?!-)([^\s\0"'&,]{{4,}}))""",  # in a URL, JSON or code
        r"://[^\s\0/:@]*:([^\s\0/]+)@",
        r"([a-z0-9]{20,})",  # what looks like a key, whatever its name
    )
]


def command_title(words: Sequence[str]) -> str:
    """The program, and the files that it is given. Any other argument could be a secret."""
    shown = words[: words.index("-m") + 2 if "-m" in words[:2] else 1]
    rest = (shlex.quote(word) if os.path.isfile(word) else _HIDDEN for word in words[len(shown) :])
    return " ".join([shlex.join(shown), *(word for word, _ in groupby(rest))])


def without_secrets(finding: Finding, words: Sequence[str]) -> Finding:
    """Hide the command's keys and passwords, which an exception's message may repeat."""
    found = {secret for pattern in _SECRETS for secret in pattern.findall("\0".join(words))}

    def hide(text: str) -> str:
        for secret in sorted(found, key=len, reverse=True):
            if not os.path.exists(secret):
                text = text.replace(secret, _HIDDEN)
        return text

    notes = tuple(map(hide, finding.notes))
    return replace(finding, message=hide(finding.message), notes=notes)
