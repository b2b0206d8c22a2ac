"""The .cfg format: sections of key=value lines. Each section after the first is a layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from detsan.errors import DetsanError
from detsan.findings import Finding, Location

Number = TypeVar("Number", int, float)

_FULL_NAMES = {"conv": "convolutional", "max": "maxpool", "network": "net"}  # Darknet takes both


class DarknetFileError(DetsanError):
    """An invalid .cfg or .weights file. Each finding points to a line of the .cfg."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings


@dataclass
class Section:
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    file: str = ""
    line: int = 0
    lines: dict[str, int] = field(default_factory=dict)  # the line number of each key

    def location(self, key: str | None = None) -> Location:
        return Location(self.file, self.lines.get(key or "", self.line))

    def fault(self, key: str | None, message: str, remedy: str = "") -> DarknetFileError:
        remedy = remedy or "Compare the section with Darknet's yolov3.cfg."
        why = "Darknet would stop here, or silently build a different network."
        finding = Finding(
            "model-config", message, why=why, help=remedy, location=self.location(key)
        )
        return DarknetFileError(finding)

    def numbers(self, key: str, kind: Callable[[str], Number]) -> list[Number]:
        if key not in self.values:
            raise self.fault(None, f"[{self.kind}] has no {key}")
        try:
            return [kind(word) for word in self.values[key].split(",") if word.strip()]
        except ValueError:
            raise self.fault(key, f"{key}={self.values[key]} is not a list of numbers") from None

    def number(
        self, key: str, kind: Callable[[str], Number], default: Number | None = None
    ) -> Number:
        if key not in self.values and default is not None:
            return default
        numbers = self.numbers(key, kind)
        if len(numbers) != 1:
            raise self.fault(key, f"{key} must be one number")
        return numbers[0]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, int, default)
        if value < 1:
            raise self.fault(key, f"{key} must be 1 or more, not {value}")
        return value


def parse(text: str, file: str) -> list[Section]:
    """Parse a .cfg, which must have [net] first and then at least one layer."""
    sections: list[Section] = []
    for number, whole in enumerate(text.splitlines(), 1):
        line = whole.partition("#")[0].partition(";")[0].strip()
        key, equals, value = (part.strip() for part in line.lower().partition("="))
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip().lower()
            sections.append(Section(_FULL_NAMES.get(kind, kind), file=file, line=number))
        elif equals and sections:
            if key not in sections[-1].values:  # Darknet also uses the first value
                sections[-1].values[key], sections[-1].lines[key] = value, number
        elif line:
            outside = Section("", file=file, line=number)
            raise outside.fault(
                None, f"{line[:40]!r} is neither a [section] nor a key=value in one"
            )
    if len(sections) < 2 or sections[0].kind != "net":
        start = Section("", file=file, line=1)
        raise start.fault(None, "a Darknet .cfg must start with [net], followed by layers")
    return sections


def render(sections: Iterable[Section]) -> str:
    blocks = (
        [f"[{section.kind}]", *(f"{key}={value}" for key, value in section.values.items())]
        for section in sections
    )
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"
