"""Which rules are reported, and the settings in the nearest pyproject.toml."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from detsan.decoding import decode
from detsan.errors import DetsanError
from detsan.findings.finding import Finding
from detsan.findings.rules import RULES, Severity
from detsan.findings.wording import require_choice, suggestion


@dataclass(frozen=True)
class Policy:
    """Filters findings and overrides their severity.

    A selector is a rule name or its first words: `box` means every `box-...` rule.
    If `select` and `ignore` both match a rule, the longer selector wins, and `ignore` on a tie.
    """

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    severity: Mapping[str, Severity] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for selector in (*self.select, *self.ignore, *self.severity):
            if not any(matches(selector, rule) for rule in RULES):
                raise DetsanError(f"no rule is named {selector!r}.{suggestion(selector, RULES)}")
        for selector, severity in self.severity.items():
            require_choice(f"the severity of {selector}", severity, get_args(Severity))

    def wants(self, rule: str) -> bool:
        selected, ignored = _longest(self.select, rule), _longest(self.ignore, rule)
        if self.select and not selected:
            return False
        return not ignored or len(selected) > len(ignored)

    def apply(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the selected findings, with the user's severity overrides applied."""
        return [self._with_severity(finding) for finding in findings if self.wants(finding.rule)]

    def _with_severity(self, finding: Finding) -> Finding:
        selector = _longest(self.severity, finding.rule)
        return replace(finding, severity=self.severity[selector]) if selector else finding


def matches(selector: str, rule: str) -> bool:
    return rule == selector or rule.startswith(selector.rstrip("-") + "-")


def _longest(selectors: Iterable[str], rule: str) -> str:
    return max((s for s in selectors if matches(s, rule)), key=len, default="")


_KEYS: dict[str, tuple[type, str]] = {
    "select": (list, "a list of rule names"),
    "ignore": (list, "a list of rule names"),
    "severity": (dict, "a table from rule name to severity"),
    "on-error": (str, "a string"),
    "checks": (str, "a string"),
    "strict": (bool, "true or false"),
    "bundles": (bool, "true or false"),
    "check-annotations": (bool, "true or false"),
    "box-format": (str, "a string"),
    "box-units": (str, "a string"),
    "num-classes": (int, "a whole number"),
}


@dataclass(frozen=True)
class ProjectConfig:
    values: dict[str, Any] = field(default_factory=dict)

    def choose(self, key: str, given: Any, default: Any) -> Any:
        """Return the flag or argument if given, else the file's value, else the default."""
        return given if given is not None else self.values.get(key, default)

    def policy(
        self, select: Iterable[str] | None = None, ignore: Iterable[str] | None = None
    ) -> Policy:
        """Build the policy. `select` replaces the file's list, and `ignore` adds to the file's."""
        chosen = selectors(select)
        ignored = [s for s in selectors(self.values.get("ignore")) if s not in chosen]
        return Policy(
            select=chosen or selectors(self.values.get("select")),
            ignore=(*ignored, *selectors(ignore)),
            severity=self.values.get("severity", {}),
        )


def load_config(start: Path | None = None) -> ProjectConfig:
    """Read the first table found in `start` (default: the working folder) or a folder above it."""
    folder = (start or Path.cwd()).resolve()
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        table = _read_table(path) if path.is_file() else None
        if table is not None:
            _validate(table, path)
            return ProjectConfig(table)
    return ProjectConfig()


def _read_table(path: Path) -> dict[str, Any] | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    # Do not report a syntax error in a file that does not configure detsan. UTF-16 has zeros.
    if b"detsan" not in data.replace(b"\0", b""):
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        table: dict[str, Any] | None = tomllib.loads(decode(data)).get("tool", {}).get("detsan")
    except tomllib.TOMLDecodeError as error:
        raise DetsanError(f"{path} is not valid TOML: {error}") from error
    return table


def _validate(table: dict[str, Any], path: Path) -> None:
    for key, value in table.items():
        if key not in _KEYS:
            raise DetsanError(f"{path}: [tool.detsan] has no key {key!r}.{suggestion(key, _KEYS)}")
        kind, wanted = _KEYS[key]
        if not isinstance(value, kind):
            raise DetsanError(f"{path}: [tool.detsan] {key} must be {wanted}, not {value!r}")


def selectors(given: Iterable[str] | None) -> tuple[str, ...]:
    """Split a string, or a list of strings, into selectors at commas and spaces."""
    texts = [given] if isinstance(given, str) else given or ()
    return tuple(word for text in texts for word in str(text).replace(",", " ").split())
