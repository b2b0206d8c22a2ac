"""The result of a repair, and the file in the copy that lists its changes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from detsan.findings import Finding, Location

CHANGE_LIST = "detsan-changes.json"
SCHEMA = 1
# These stand in place of a rule, for a change that no finding asked for.
CONVERSION = "conversion"
OUTSIDE_DATASET = "outside-dataset"


@dataclass(frozen=True, slots=True)
class Difference:
    """Text that changed. There is no text if a whole file was removed, moved or rewritten."""

    file: str
    line: int | None = None
    before: str | None = None
    after: str | None = None
    removed: bool = False
    moved_to: str | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """One applied fix. Paths are relative to the copy; line numbers refer to the source."""

    rule: str
    action: str
    reason: str
    safe: bool
    location: Location
    image: str | None
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class Repair:
    """The changes made in the copy, and the problems that remain."""

    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]  # errors first
    guessable: tuple[str, ...]  # the remaining rules that `unsafe_fixes` can fix
    summary: dict[str, int]  # the images and objects, before and after

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def __repr__(self) -> str:
        return f"<Repair: changes={len(self.changes)}, findings={len(self.findings)}>"


def change_list(changes: Sequence[Change], summary: dict[str, int]) -> bytes:
    """Encode the list of changes. It uses none of COCO's keys, so it is never read as COCO."""
    document = {"schema": SCHEMA, "summary": summary, "changes": msgspec.to_builtins(changes)}
    return (
        json.dumps(document, indent=1, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    )
