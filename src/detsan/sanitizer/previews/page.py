"""Writes the page before the run, while it goes on, and at its end.

People pass the page on, so the secrets of the command line stay out of it. NumPy, Pillow and Jinja
are imported late, so that a run without a page does not wait for them.
"""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detsan import notebooks
from detsan.errors import DetsanError
from detsan.files import is_stream
from detsan.findings import Finding, Location, Report
from detsan.findings.coverage import coverage_line
from detsan.findings.terminal import Terminal, describe_step, source_line
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder, find_bundle

if TYPE_CHECKING:
    from detsan.sanitizer.previews.comparison import Comparison

_UPDATE_SECONDS = 15
_SEVERITIES = "error", "warning", "note"
_UNFINISHED = "The run had not ended when this page was written."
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


class RunPage:
    """The page of one run. Entering it writes a first page, so that a bad path fails at once.

    With no `path`, it writes nothing.
    """

    def __init__(
        self, path: Path | None, words: Sequence[str], folder: SharedFolder, settings: Settings
    ) -> None:
        self.path, self._words = path, words
        self._folder, self._settings = folder, settings
        self._report = Report()
        self._proof_pictures: Mapping[str, list[str]] = {}  # by stage
        self._shown: object = None
        self._inline_previews: object = None
        self._inline_page: str | None = None
        self._comparison: Comparison | None = None
        self._updated = time.monotonic()

    def __enter__(self) -> "RunPage":
        self._write(_UNFINISHED)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            with suppress(DetsanError):
                self._write(f"detsan stopped: {str(error) or type(error).__name__}")

    def update(self, so_far: Callable[[], Report]) -> None:
        """Keep the page fresh, to be read during the run, or after the launcher too is killed."""
        if self.path is None or time.monotonic() - self._updated < _UPDATE_SECONDS:
            return
        self._report = so_far()
        state = list(self._report.findings), self._previews()
        if state != self._shown:
            self._shown = state
            with suppress(DetsanError):  # the last attempt will say what is wrong
                self._write(_UNFINISHED)
        self._updated = time.monotonic()

    def finish(self, report: Report, ending: str, proof_pictures: Mapping[str, list[str]]) -> None:
        """Write the final page. A failure is only printed, since the exit status matters more."""
        self._report, self._proof_pictures, terminal = report, proof_pictures, Terminal(sys.stderr)
        try:
            self._write(ending)
        except DetsanError as error:
            terminal.failure(str(error))
        else:
            if self.path:
                terminal.status(f"wrote the page to {Location(str(self.path)).nearby()}")
        if notebooks.can_display():
            report.page = self._new_batches()

    def forget_batches(self) -> None:
        for preview in self._previews():
            shutil.rmtree(preview, ignore_errors=True)
        self._comparison = None

    def _new_batches(self) -> str | None:
        """Return the page's batches alone, for a notebook, unless it has shown these before."""
        previews = self._previews()
        if previews == self._inline_previews or not previews:
            return None
        from detsan.pages.html import page_html

        page = page_html("sanitizer/previews/batches.html", title="batches", **self._batches())
        shown, self._inline_previews, self._inline_page = self._inline_page, previews, page
        return None if page == shown else page

    def _previews(self) -> dict[Path, float]:
        """Return the saved previews, each with the time of its latest change."""
        return {path: path.stat().st_mtime for path in sorted(self._folder.live.glob("*.preview"))}

    def _batches(self) -> dict[str, Any]:
        """Return what the template needs to draw the batches."""
        # Not for the first page: NumPy starts threads, and the launcher has yet to fork.
        if previews := list(self._previews()):
            from detsan.sanitizer.previews.comparison import compare

            try:
                findings = self._report.findings
                self._comparison = compare(previews, findings, self._settings, self._comparison)
            except Exception as error:  # a bug of ours must not cost the findings or the status
                self._comparison = None
                return {"comparison": None, "failure": repr(error)}
        return {"comparison": self._comparison, "failure": None}

    def _picture_of(self, finding: Finding) -> str | None:
        if not finding.saved:
            return None
        from detsan.sanitizer.previews.comparison import bundle_picture

        return bundle_picture(find_bundle(Path(finding.saved), self._folder.path.parent))

    def _write(self, ending: str) -> None:
        if self.path is None or (ending == _UNFINISHED and is_stream(self.path)):
            return
        from detsan.pages.html import write_template

        report = self._report
        findings = sorted(report.findings, key=lambda f: _SEVERITIES.index(f.severity))
        write_template(
            self.path,
            "sanitizer/previews/page.html",
            title=_command_title(self._words),
            ending=ending,
            coverage=coverage_line(report.summary) if report.summary else "",
            findings=[
                _shown(without_secrets(finding, self._words), self._picture_of(finding))
                for finding in findings
            ],
            proofs=report.summary.get("proofs", []),
            proof_pictures=self._proof_pictures,
            **self._batches(),
        )


def _shown(finding: Finding, picture: str | None) -> dict[str, Any]:
    step = describe_step(finding)
    return {
        "finding": finding,
        "place": f"{finding.location or ''} {f'({step})' if step else ''}",
        "source": source_line(finding.location) if finding.location else "",
        "picture": picture,
    }


def _command_title(words: Sequence[str]) -> str:
    """Return the program and the files that it is given. Any other argument could be a secret."""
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
