"""Recognizing reviews and submissions. They look like annotations, but they hold suggestions."""

import re

from detsan.datasets.folders import name_of

FIRST_COLUMNS = "image", "suspicion", "kind"
DESCRIPTION = "The doubtful labels that detsan found"
JSON_START = f'{{"info":{{"description":"{DESCRIPTION}"'

_HEADER = re.compile(r"\W*" + r"\W+".join(FIRST_COLUMNS))  # as any spreadsheet saves it again
_RESULTS_NAME = re.compile(r"submission|prediction", re.IGNORECASE)


def is_review(head: str) -> bool:
    return head.startswith(JSON_START) or bool(_HEADER.match(head))


def is_named_as_results(file: str) -> bool:
    """Return whether a file's name says that it holds results. It may have no scores."""
    return bool(_RESULTS_NAME.search(name_of(file)))
