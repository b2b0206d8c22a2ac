"""What a repair did, and the file in the copy that lists it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from detsan.findings import Finding, Location

CHANGE_LIST = "detsan-changes.json"
SCHEMA = 1


@dataclass(frozen=True, slots=True)
class Difference:
    """Text that changed. Where a whole file was removed or written anew, there is no text."""

    file: str
    line: int | None = None
    before: str | None = None
    after: str | None = None
    removed: bool = False


@dataclass(frozen=True, slots=True)
class Change:
    """One repair. Paths are relative to the copy, and lines count in the source."""

    rule: str
    action: str
    reason: str
    safe: bool
    location: Location
    image: str | None
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class Repair:
    """The changes that make the copy, and what is still wrong with it."""

    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]  # errors first
    guessable: tuple[str, ...]  # the rules among those for which `unsafe_fixes` has a guess
    summary: dict[str, int]  # the images and objects, before and after

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def __repr__(self) -> str:
        return f"<Repair: changes={len(self.changes)}, findings={len(self.findings)}>"


def change_list(changes: Sequence[Change], summary: dict[str, int]) -> bytes:
    """It has no list under a key of COCO's, so that no reader takes it for annotations."""
    document = {"schema": SCHEMA, "summary": summary, "changes": msgspec.to_builtins(changes)}
    return (
        json.dumps(document, indent=1, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    )
