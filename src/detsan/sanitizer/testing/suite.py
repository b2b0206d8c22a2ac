"""The sessions of a process under `detsan run`: one for each test, and one for all else."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from detsan.findings import Finding, Report, merge_repeat
from detsan.findings.policy import ProjectConfig
from detsan.sanitizer import internals
from detsan.sanitizer.runtime.journal import Entry, Journal
from detsan.sanitizer.runtime.ranks import TORCH, mpi_variables
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.session import Session
from detsan.sanitizer.testing.watched import ALWAYS_IGNORED, WatchedTest

_InReport = Callable[[Finding], Finding | None]  # a finding as the run's report has it, if at all


class Suite:
    """A process that runs no tests keeps its first session to the end."""

    active: ClassVar["Suite | None"] = None

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.settings = settings
        self.session = Session(settings, journal)
        self._is_watching = self._is_in_test = False
        self._entries: dict[Journal | None, dict[str, Entry]] = {}  # a fork has its own journal

    @property
    def can_watch_test(self) -> bool:
        """False for ranks, which must all go on or all stop, and for a test inside a test."""
        size = (mpi_variables() or TORCH).size
        has_ranks = internals.world_size() > 1 or os.environ.get(size, "1") != "1"
        return not (has_ranks or self._is_in_test or self.settings.is_trial)

    def start(self) -> None:
        """Start the session, unless it runs already."""
        if not self._is_watching:
            Suite.active, self._is_watching = self, True
            self.session.start()

    def finish(self, in_report: _InReport = lambda finding: finding) -> dict[str, Entry]:
        """Finish the session, and return its entries as merged with the earlier ones.

        Until now, each has stood in the journal in the place of the earlier one with its key.
        """
        self.session.finish()
        journal, reporter = self.session.engine.journal, self.session.engine.main_reporter
        assert journal is not None
        earlier, merged = self._entries.get(journal, {}), {}
        for key, entry in reporter.entries.items():
            first, finding = earlier.get(key), in_report(entry.finding)
            if first and finding:
                merged[key] = replace(first, finding=merge_repeat(first.finding, finding))
            elif finding:
                merged[key] = replace(entry, finding=finding)
            if latest := merged.get(key, first):
                journal.record(latest)
            else:
                journal.withdraw(key)
        return merged

    @contextmanager
    def watching(self, test: WatchedTest, name: str, **options: Any) -> Iterator[Report]:
        """Give a test a session of its own. Nothing is watched after it, until `start`.

        Until the test is torn down, its mocks are where a new session would put its wrappers.
        """
        self._renew(self._settings_with(**options), self.finish())
        self.start()
        self._is_in_test = True

        def in_report(finding: Finding) -> Finding | None:
            notes = (*finding.notes, f"This was first found in the test {name}.")
            return None if test.is_expected(finding) else replace(finding, notes=notes)

        try:
            yield self.session.report
        except BaseException as error:
            self.session.failed(error)
            raise
        finally:
            self._is_in_test = False
            self._renew(self.settings, self.finish(in_report))

    def _settings_with(
        self, select: Any = None, ignore: Any = (ALWAYS_IGNORED,), on_error: Any = None, **_: Any
    ) -> Settings:
        """A test may choose its rules, and what an error does. All else is the run's."""
        policy = ProjectConfig(vars(self.settings.policy)).policy(select, ignore)
        return replace(self.settings, policy=policy, on_error=on_error or self.settings.on_error)

    def _renew(self, settings: Settings, entries: dict[str, Entry]) -> None:
        earlier, journal = self.session, self.session.engine.journal
        self._entries.setdefault(journal, {}).update(entries)
        self.session = Session(settings, journal)
        self.session.engine.take_over(earlier.engine)
        earlier.close()
        # It has the kernels, so a block must join it, and not install them again.
        Session.active, self._is_watching = self.session, False
