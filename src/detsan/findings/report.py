"""What a command found, and its JSON form."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings.finding import Finding, json_safe
from detsan.overwriting import REPORT, require_replaceable

SCHEMA = 1


@dataclass
class Report:
    """Findings, and a summary of what was checked."""

    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)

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
