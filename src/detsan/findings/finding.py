"""The finding that every check returns, the report that collects them, and their JSON form."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import CodeType
from typing import Any, Literal, cast

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings.rules import RULES, Severity
from detsan.notebooks import place_in_source
from detsan.overwriting import REPORT, require_replaceable

Certainty = Literal["proven", "likely"]

MAX_SAMPLES = 20  # per finding of a live run

_RULE_DEFAULT = cast(Severity, "")


@dataclass(frozen=True)
class Location:
    """A line of the user's code, or a place in an annotation file."""

    file: str
    line: int | None = None
    function: str | None = None
    record: str | None = None  # such as "annotation 17", where a line number would not help

    @classmethod
    def in_code(cls, code: CodeType, line: int | None = None) -> "Location":
        """The location of a line of running code, by default its first."""
        return cls(*place_in_source(code, line or code.co_firstlineno))

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        if self.function and self.function != "<module>":
            place += f", in {self.function}"
        return f"{place}, {self.record}" if self.record else place

    def nearby(self) -> "Location":
        """The same location, with a relative path if it is under the working folder."""
        try:
            return replace(self, file=str(Path(self.file).relative_to(Path.cwd())))
        except (ValueError, OSError):
            return self

    def in_package(self) -> str:
        """The location as text, with the path of an installed file starting at its package."""
        return str(self.nearby()).rpartition(f"site-packages{os.sep}")[2]


@dataclass(frozen=True)
class Sample:
    """One image of a dataset. `index` is its index in the innermost dataset, not in a Subset."""

    dataset: str | None = None
    index: int | None = None
    file: str | None = None
    position: int | None = None  # in its batch, from 0

    def __str__(self) -> str:
        name = self.dataset if self.index is None else f"{self.dataset or ''}[{self.index}]"
        position = None if self.position is None else f"item {self.position} of its batch"
        return ", ".join(part for part in (name, self.file, position) if part)


@dataclass(frozen=True)
class Finding:
    """One defect. `severity`, `why` and `help` default to those of its rule."""

    rule: str
    message: str
    severity: Severity = _RULE_DEFAULT
    certainty: Certainty = "proven"
    why: str = ""
    help: str = ""
    count: int = 1
    location: Location | None = None
    origin: Location | None = None
    stack: tuple[Location, ...] = ()  # outermost first
    phase: str | None = None
    epoch: int | None = None
    step: int | None = None
    rank: int | None = None
    samples: tuple[Sample, ...] = ()  # only those that are at fault
    notes: tuple[str, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    saved: str | None = None  # the folder that `detsan replay` takes
    # Data URLs, for a notebook. They are not stored.
    pictures: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("severity", "why", "help"):
            if not getattr(self, name):
                object.__setattr__(self, name, getattr(RULES[self.rule], name))

    def __str__(self) -> str:
        place = f" ({self.location})" if self.location else ""
        sample = f" [sample {self.samples[0]}]" if self.samples else ""
        return f"{self.severity}[{self.rule}]: {self.message}{place}{sample}"

    def to_dict(self) -> dict[str, Any]:
        """The finding as strict JSON values."""
        return {name: json_safe(value) for name, value in asdict(self).items() if name in _STORED}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Finding":
        """The reverse of `to_dict`. Fields that a later release added are ignored."""
        values = {name: record[name] for name in _STORED if name in record}
        for name in ("location", "origin"):
            if values.get(name):
                values[name] = Location(**_known_fields(Location, values[name]))
        for name, kind in (("stack", Location), ("samples", Sample)):
            values[name] = tuple(kind(**_known_fields(kind, v)) for v in values.get(name, ()))
        values["notes"] = tuple(values.get("notes", ()))
        return cls(**values)

    def _repr_html_(self) -> str:
        from detsan.findings.display import finding_html

        return finding_html(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


_STORED = {each.name for each in fields(Finding)} - {"pictures"}


def merge_repeat(first: Finding, again: Finding) -> Finding:
    """The first finding, with the count and the samples of its repeat added."""
    known = {_identity(sample) for sample in first.samples}
    new = [sample for sample in again.samples if _identity(sample) not in known]
    samples = (*first.samples, *new)[: max(MAX_SAMPLES, len(first.samples))]
    return replace(first, count=first.count + again.count, samples=samples)


def _identity(sample: Sample) -> Sample:
    return sample if sample.index is None else replace(sample, position=None)


def _known_fields(kind: Any, record: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: record[f.name] for f in fields(kind) if f.name in record}


def json_safe(value: Any) -> Any:
    """Convert to strict JSON values: arrays become lists, and NaN and infinity become strings."""
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if hasattr(value, "tolist"):
        return json_safe(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


SCHEMA = 1


@dataclass
class Report:
    """Findings, and a summary of what was checked."""

    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    # The page of batches, for a notebook. It is not stored.
    page: str | None = field(default=None, repr=False, compare=False)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def to_json(self) -> str:
        document = {
            "schema": SCHEMA,
            "summary": json_safe(self.summary),
            "findings": [finding.to_dict() for finding in self.findings],
        }
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"

    def add_once(self, finding: Finding) -> None:
        """Add the finding, unless one with its rule and message is there already."""
        if all((f.rule, f.message) != (finding.rule, finding.message) for f in self.findings):
            self.findings.append(finding)

    def write(self, path: str | Path) -> None:
        """Write the report as JSON. It replaces an earlier report, but no other file."""
        require_replaceable(path, REPORT)
        try:
            write_atomically(Path(path), self.to_json())
        except OSError as error:
            raise DetsanError(f"cannot write the report to {path}: {error.strerror}") from error

    @classmethod
    def read(cls, path: str | Path) -> "Report":
        try:
            document = json.loads(Path(path).read_bytes())
            if document["schema"] > SCHEMA:
                raise DetsanError(f"{path} was written by a later detsan; upgrade to read it")
            return cls([Finding.from_dict(f) for f in document["findings"]], document["summary"])
        except OSError as error:
            raise DetsanError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DetsanError(f"{path} is not a detsan report") from error

    def _repr_html_(self) -> str:
        from detsan.findings.display import report_html

        return report_html(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text("\n".join(map(str, self.findings)) or "no findings")
