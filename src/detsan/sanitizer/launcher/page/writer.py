"""Writing the page before the run, while it goes on, and at its end.

NumPy, Pillow and Jinja are imported late, so that a run without a page does not wait for them.
"""

import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detsan.errors import DetsanError
from detsan.files import is_stream
from detsan.findings import Finding, Report
from detsan.findings.terminal import Terminal, describe_step, source_line
from detsan.sanitizer.launcher.merge import coverage_line
from detsan.sanitizer.launcher.page.secrets import command_title, without_secrets
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder

_UPDATE_SECONDS = 15
_SEVERITIES = "error", "warning", "note"
_UNFINISHED = "The run had not ended when this page was written."


class RunPage:
    """Entering it writes a first page, so that a bad path fails now and not hours later."""

    def __init__(
        self, path: Path, words: Sequence[str], folder: SharedFolder, settings: Settings
    ) -> None:
        self.path, self._words = path, words
        self._folder, self._settings = folder, settings
        self._report = Report()
        self._shown: object = None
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
        if time.monotonic() - self._updated < _UPDATE_SECONDS:
            return
        self._report = so_far()
        state = self._report.findings, [(path, path.stat().st_mtime) for path in self._previews()]
        if state != self._shown:
            self._shown = state
            with suppress(DetsanError):  # the last attempt will say what is wrong
                self._write(_UNFINISHED)
        self._updated = time.monotonic()

    def finish(self, report: Report) -> None:
        """A failure to write is only printed, since the command's exit status matters more."""
        self._report, terminal = report, Terminal(sys.stderr)
        try:
            self._write(_describe_status(report.summary["exit_status"]))
        except DetsanError as error:
            terminal.failure(str(error))
        else:
            terminal.status(f"wrote the page to {self.path}")

    def _previews(self) -> list[Path]:
        return sorted(self._folder.live.glob("*.preview"))

    def _write(self, ending: str) -> None:
        from detsan.pages.html import write_template

        if ending == _UNFINISHED and is_stream(self.path):
            return
        report, comparison, failure = self._report, None, None
        findings = sorted(report.findings, key=lambda f: _SEVERITIES.index(f.severity))
        pictures: list[str | None] = [None] * len(findings)
        # Not for the first page: NumPy starts threads, and the launcher has yet to fork.
        if previews := self._previews():
            from detsan.sanitizer.launcher.page.content import bundle_picture, compare

            try:
                comparison = compare(previews, findings, self._settings)
                pictures = list(map(bundle_picture, findings))
            except Exception as error:  # a bug of ours must not cost the findings or the status
                failure = repr(error)
        findings = [without_secrets(finding, self._words) for finding in findings]
        write_template(
            self.path,
            "sanitizer/launcher/page/page.html",
            title=command_title(self._words),
            ending=ending,
            coverage=coverage_line(report.summary) if report.summary else "",
            findings=list(map(_shown, findings, pictures)),
            comparison=comparison,
            failure=failure,
        )


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"The command ended with exit status {status}."
    names = {number.value: number.name for number in signal.Signals}
    return f"The command was ended by {names.get(-status, f'signal {-status}')}."


def _shown(finding: Finding, picture: str | None) -> dict[str, Any]:
    step = describe_step(finding)
    return {
        "finding": finding,
        "place": f"{finding.location or ''} {f'({step})' if step else ''}",
        "source": source_line(finding.location) if finding.location else "",
        "picture": picture,
    }
