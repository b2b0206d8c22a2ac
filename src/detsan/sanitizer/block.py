"""Watching a block of code, or a notebook's cells, in a process that has no launcher.

The process is its own launcher: it has a folder that its forked workers share, it runs the workers
that check annotations and judge the trace, and it writes the page.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from detsan import notebooks
from detsan.errors import DetsanError
from detsan.findings import Finding, Report
from detsan.findings.display import show_last_lines
from detsan.findings.proofs import DATA, Proof
from detsan.findings.terminal import Terminal
from detsan.sanitizer.checks.earlier_loads import EarlierLoadCheck
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import Served
from detsan.sanitizer.launcher.annotations import AnnotationChecker
from detsan.sanitizer.launcher.collector import Collector
from detsan.sanitizer.previews.page import RunPage
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.journal import (
    HELD,
    Journal,
    ProcessRecord,
    read_journals,
    read_opened,
)
from detsan.sanitizer.runtime.opened_files import note_opened_files
from detsan.sanitizer.runtime.ranks import launched_rank
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.runtime.signals import suppress_own
from detsan.sanitizer.session import Session

_POLL_S = 1.0
_OLD_WORKERS = "the DataLoader's workers were started earlier, or were not forked"
_forks = 0  # of this process


@contextmanager
def sanitize(settings: Settings, html: Path | None = None) -> Iterator[Report]:
    """Watch a block. Inside another one, or under `detsan run`, the outer settings apply."""
    block = Block(settings, html)
    pause = Block.pause_notebook and Block.pause_notebook(block)
    if Session.active and not pause:
        if html:
            Terminal(sys.stderr).status(f"{html} is not written, since detsan is already watching")
        yield Session.active.report
        return
    with pause or nullcontext(), block:
        session, ending = block.start_session(), None
        try:
            yield session.report
        except BaseException as error:
            session.failed(error)
            ending = type(error)
            raise
        finally:
            session.finish()
            session.close()  # or our own files and processes would be watched
            if block.is_in_own_process:
                block.conclude(session.report, ending)
                if block.is_first_rank and not _LAST_LINES.repeat(session.report):
                    show_last_lines(session.report)
    session.engine.stopper.raise_if_due()


class _LastLines:
    """A block around each step of a loop must not fill the log."""

    _latest: object = None

    def repeat(self, report: Report) -> bool:
        """Whether the block before was this very one, and both had one step and no finding."""
        places = stacks.resolve(stacks.capture())
        before, self._latest = self._latest, (places, len(report.findings), dict(report.summary))
        return before == self._latest and not report.findings and report.summary["batches"] <= 1


_LAST_LINES = _LastLines()


class Block(ExitStack):
    """The launcher's part of a run, for one or more sessions in this process."""

    # Set by the notebook's extension. In the context that it returns, a block watches in its place.
    pause_notebook: ClassVar[Callable[["Block"], AbstractContextManager[None] | None] | None] = None

    def __init__(self, settings: Settings, html: Path | None = None) -> None:
        super().__init__()
        self._pid = os.getpid()
        # The ranks have the same data, and each would write the page over the others'.
        self.is_first_rank = not _rank()
        self._settings = replace(
            settings,
            previews=self.is_first_rank and (html is not None or notebooks.can_display()),
            check_annotations=self.is_first_rank and settings.check_annotations,
        )
        self._html = html if self.is_first_rank else None
        self._polled = time.monotonic()
        self.session: Session | None = None
        self._forks_at_start: int | None = _forks
        self._opened: list[str] = []
        self._ignores_files = False
        self._checked: AnnotationChecker | None = None

    def take_over(self, earlier: "Block") -> "Block":
        """Before entry: keep what a block that has ended knew of weights and annotations."""
        self.session, self._opened = earlier.session, earlier._opened
        self._checked = earlier._collector.annotations
        return self

    def __enter__(self) -> "Block":
        folder = self._folder = SharedFolder.create()
        self._journal = Journal(folder, has_launcher=False)
        self._collector = Collector(folder, self._settings, is_guest=True)
        if self._checked:
            self._collector.annotations.take_over(self._checked)
        with ExitStack() as undo:
            undo.callback(self._clean_up)
            self._page = RunPage(self._html, _command(), folder, self._settings).__enter__()
            if self._settings.check_annotations:
                for file in self._opened:
                    self._journal.opened(file)
                undo.callback(note_opened_files(self._journal, lambda: self._ignores_files))
            self.push(undo.pop_all())
        return self

    @property
    def is_in_own_process(self) -> bool:
        """False in a forked child, which may leave the block too."""
        return os.getpid() == self._pid

    @property
    def has_files(self) -> bool:
        """False if the cache was cleared, or if a later run took an idle kernel's for abandoned."""
        return self._folder.live.exists()

    def start_session(self) -> Session:
        """Start watching, with checks that have seen nothing. Only the loaded weights are known."""
        earlier, session = self.session, Session(self._settings, self._journal)
        self.session = session
        if earlier:
            session.engine.take_over(earlier.engine)
            self._page.forget_batches()
        session.start()
        session.engine.add([EarlierLoadCheck])
        session.warn_of_library_bugs()
        session.engine.hooks.add(_Polling(session.engine, self))
        return session

    def poll(self) -> None:
        """Show what the workers have found, and keep the page fresh."""
        if time.monotonic() - self._polled < _POLL_S or not self.is_in_own_process:
            return
        assert self.session is not None
        reporter = self.session.engine.main_reporter
        with suppress_own(OSError, DetsanError):
            self._folder.mark_alive()
            reporter.include(self._collector.poll())
            self._page.update(lambda: reporter.report)
        self._polled = time.monotonic()

    def conclude(self, report: Report, ending: type[BaseException] | None) -> None:
        """Complete the report of a session that has finished. `ending` is what it raised."""
        assert self.session is not None
        reporter, others = self.session.engine.main_reporter, read_journals(self._folder)
        report.findings[:] = [f for f in report.findings if f not in reporter.included]
        report.findings += [f for f in _findings_of(others) if not reporter.knows(f)]
        unseen = (spot for process in others for spot in process.blind_spots)
        report.summary["not_seen"] = list(dict.fromkeys([*report.summary["not_seen"], *unseen]))
        self._collector.finish(report, wait=ending is not KeyboardInterrupt)
        self._collector.add_proofs(report)
        how = f"raised {ending.__name__}" if ending else "ran to its end"
        self._page.finish(report, f"The watched code {how}.", self._collector.pictures)

    def note_workers(self) -> None:
        """A loader's workers have served a batch. If they are persistent, they may not trace."""
        if self._forks_at_start == _forks and self._settings.traces:
            self._forks_at_start = None
            self._journal.proof(Proof(DATA, "not made", _OLD_WORKERS))

    @contextmanager
    def ignoring_files(self) -> Iterator[None]:
        before, self._ignores_files = self._ignores_files, True
        try:
            yield
        finally:
            self._ignores_files = before

    def skip_trace(self) -> None:
        self._collector.trace.begin_anew()

    def begin_anew(self) -> None:
        """Forget what has been reported, so that the next report is only of what follows."""
        self._collector.begin_anew()
        self._folder.forget_claims()
        self._forks_at_start = _forks
        for journal in self._folder.live.glob("*.journal"):
            journal.unlink()

    def _clean_up(self) -> None:
        if self.session and not self.session.engine.is_closed:
            self.session.close()
        self.remove_files()

    def remove_files(self) -> None:
        if self.is_in_own_process:
            self._collector.close()
            self._opened = list(dict.fromkeys(read_opened(self._journal.opened_file)))
            self._folder.clean_up()


class _Polling(Check):
    """Polls between two batches. A thread could hold a lock at the moment that a loader forks."""

    def __init__(self, engine: Engine, block: Block) -> None:
        super().__init__(engine)
        self._block = block

    def on_batch(self, served: Served) -> None:
        self._block.poll()
        if served.loader_pass.prefetched:
            self._block.note_workers()


def _findings_of(processes: list[ProcessRecord]) -> list[Finding]:
    entries = {key: entry for process in processes for key, entry in process.entries.items()}
    return [entry.finding for key, entry in entries.items() if key != HELD]


def _rank() -> int | None:
    distributed = sys.modules["torch"].distributed
    is_running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if is_running else launched_rank()


def _command() -> list[str]:
    return ["notebook"] if notebooks.current_shell() else getattr(sys, "argv", None) or ["python"]


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)
