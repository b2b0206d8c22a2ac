"""The `[tool.detsan]` table of the nearest pyproject.toml."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detsan.decoding import decode
from detsan.errors import DetsanError
from detsan.findings.policy import Policy
from detsan.findings.wording import suggestion

_KEYS: dict[str, tuple[type, str]] = {
    "select": (list, "a list of rule names"),
    "ignore": (list, "a list of rule names"),
    "severity": (dict, "a table from rule name to severity"),
    "on-error": (str, "a string"),
    "checks": (str, "a string"),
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
        chosen = _selectors(select)
        ignored = [s for s in _selectors(self.values.get("ignore")) if s not in chosen]
        return Policy(
            select=chosen or _selectors(self.values.get("select")),
            ignore=(*ignored, *_selectors(ignore)),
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


def _selectors(given: Iterable[str] | None) -> tuple[str, ...]:
    """Split a string, or a list of strings, into selectors at commas and spaces."""
    texts = [given] if isinstance(given, str) else given or ()
    return tuple(word for text in texts for word in str(text).replace(",", " ").split())
