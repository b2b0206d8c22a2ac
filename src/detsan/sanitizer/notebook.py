"""`%load_ext detsan`: watching the cells of a notebook.

The cells share one session, as the lines of a script do, so that a validation is compared with the
training of an earlier cell. But each cell has its own report. The session starts anew after an
error, and when a cell that has trained or had findings runs again: its code may have been fixed.
A `sanitize` block or the callback interrupts it, and behaves as it does without the extension.
"""

import atexit
import sys
import threading
import traceback
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from detsan.errors import DetsanError, SanitizerError, mark_reported, was_reported
from detsan.findings import Finding, Report
from detsan.findings.display import show_last_lines
from detsan.sanitizer.block import Block
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import Totals
from detsan.sanitizer.runtime.ownership import owner_of
from detsan.sanitizer.runtime.patches import Function, Patches
from detsan.sanitizer.runtime.settings import Settings

_NO_TRAINING = "how validation differs from training, since no training was watched"


class NotebookWatcher:
    """Watches the cells of one IPython shell, until it is closed."""

    def __init__(self, shell: Any, settings: Settings) -> None:
        self.report = Report()  # of the latest cell that had one
        self._settings = replace(settings, is_interactive=True)
        self._cell: set[str] = set()  # what the running cell is known by
        self._depth = 0  # of cells that run other cells, as %%capture does
        self._start_block(None)
        self._undo = Patches()
        for event, hook in ("pre_run_cell", self._before), ("post_run_cell", self._after):
            shell.events.register(event, hook)
            self._undo.callback(shell.events.unregister, event, hook)
        self._undo.wrap(shell, "showtraceback", self._explaining)
        shell.observe(self._shutting_down, "exit_now")
        self._undo.callback(shell.unobserve, self._shutting_down, "exit_now")
        Block.pause_notebook = self._pause_for
        atexit.register(self.close)

    def use(self, settings: Settings) -> None:
        """Go on with other settings."""
        self._settings = replace(settings, is_interactive=True)
        if self._is_watching:
            self._start_block(self._end_block())

    def close(self) -> None:
        atexit.unregister(self.close)
        Block.pause_notebook = None
        self._undo.close()
        self._block.close()

    def _shutting_down(self, change: Any) -> None:
        """A kernel that is slow to exit is killed before `atexit`. A cell may still be running."""
        self._undo.close()
        self._block.remove_files()

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        with self._session.engine.rerunning(), self._block.ignoring_files():
            yield

    @property
    def _is_watching(self) -> bool:
        """False while a block of the user's watches in our place, and in a forked child."""
        return not self._session.engine.is_closed and self._block.is_in_own_process

    def _start_block(self, earlier: Block | None) -> None:
        block = Block(self._settings)
        self._block = (block.take_over(earlier) if earlier else block).__enter__()
        self._start_session()

    def _end_block(self) -> Block:
        self._conclude()
        self._block.close()
        return self._block

    def _pause_for(self, block: Block) -> AbstractContextManager[None] | None:
        is_in_cell = threading.current_thread() is threading.main_thread()
        return self._paused(block) if is_in_cell and self._is_watching else None

    @contextmanager
    def _paused(self, block: Block) -> Iterator[None]:
        """Let `sanitize` or the callback watch with its own options, and give its own report."""
        block.take_over(self._end_block())
        try:
            yield
        except BaseException as error:
            mark_reported(error)
            raise
        finally:
            if block.is_in_own_process:
                self._start_block(block)

    def _start_session(self) -> None:
        self._session = self._block.start_session()
        self._restarting_cells: set[str] = set()
        self._begin_report()

    def _begin_report(self) -> None:
        self._ending: type[BaseException] | None = None
        self._totals = replace(self._session.engine.states.totals)
        reporter = self._session.engine.main_reporter
        reporter.include([])
        reporter.blind_spots, reporter.assumptions = [], {}
        self._earlier = list(reporter.report.findings)
        self._block.begin_anew()

    def _before(self, info: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self._is_watching:
            # An edited cell keeps its id, where the frontend sends one.
            self._cell = {info.raw_cell, getattr(info, "cell_id", None) or info.raw_cell}
            if not self._block.has_files:
                self._block.close()
                self._start_block(self._block)
            elif self._session.is_stopping or not self._restarting_cells.isdisjoint(self._cell):
                self._start_session()
            self._begin_report()  # a file that was uploaded since is no output of this cell

    def _after(self, result: Any) -> None:
        # `_before` is not called for an empty cell, or for the one that loads the extension.
        self._depth = max(self._depth - 1, 0)
        if not self._depth and self._is_watching:
            self._conclude()

    def _conclude(self) -> None:
        """Show the report of what has run since the latest one, and begin the next."""
        # The end of each cell gives its verdicts again, so only repeats before it count.
        repeated = {_identity(f) for f in self._session.report.findings if f not in self._earlier}
        self._session.finish()
        old = {_identity(f): f for f in self._earlier if _identity(f) not in repeated}
        work = self._work()
        # A look at one batch, or a step by hand, must not wait for the annotations to be read.
        is_brief = max(work.batches, work.steps) <= 1
        if is_brief:
            self._block.skip_trace()
        try:
            report = self._new_report(old, self._ending)
        except KeyboardInterrupt:  # it ends only the wait for the workers
            report = self._new_report(old, KeyboardInterrupt)
        if work.steps or report.findings:
            self._restarting_cells |= self._cell
        made = [proof for proof in report.summary["proofs"] if proof["status"] != "not made"]
        if work.steps or work.batches or report.findings or made:
            report.summary["not_seen"] += self._blind_spots(list(old.values()))
            self.report = report
            brief = replace(report, summary=report.summary | {"proofs": made})
            show_last_lines(brief if is_brief else report)
        self._begin_report()

    def _new_report(self, old: Container[object], ending: type[BaseException] | None) -> Report:
        findings = [f for f in self._session.report.findings if _identity(f) not in old]
        report = Report(findings, {**self._session.report.summary, **self._work().counts()})
        self._block.conclude(report, ending)
        return report

    def _work(self) -> Totals:
        """Return what this cell has done."""
        now, before = vars(self._session.engine.states.totals), vars(self._totals)
        return Totals(**{name: now[name] - before[name] for name in now})

    def _blind_spots(self, earlier: list[Finding]) -> list[str]:
        engine = self._session.engine
        rules = dict.fromkeys(each.rule for each in earlier if each.severity != "note")
        spots = [f"repeats of {rule}, which an earlier cell has reported" for rule in rules]
        has_predicted = engine.state.timeline.step_info()["phase"] == "validation"
        return spots + [_NO_TRAINING] * (has_predicted and not engine.states.totals.steps)

    def _explaining(self, original: Function) -> Function:
        """Examine a cell's exception. A cause that is found replaces most of its traceback."""

        def showtraceback(*args: Any, **kwargs: Any) -> Any:
            error = sys.exc_info()[1]
            if error is None or not self._is_new(error) or not self._is_about_training(error):
                return original(*args, **kwargs)
            self._ending = type(error)
            self._session.failed(error)
            cause = self._session.engine.stopper.cause
            with Patches() as patches:
                if cause and cause.rule != "uncaught-exception" and not _is_ours(error):
                    vars(error)["_render_traceback_"] = lambda: _short_traceback(error)
                    patches.callback(vars(error).pop, "_render_traceback_")
                return original(*args, **kwargs)

        return showtraceback

    def _is_new(self, error: BaseException) -> bool:
        return self._is_watching and not (self._ending or was_reported(error))

    def _is_about_training(self, error: BaseException) -> bool:
        """False for a typo or a failed plot, in a cell that has not used torch."""
        frames, work = stacks.frames_of(error.__traceback__), self._work()
        return bool(work.batches or work.steps or isinstance(error, SanitizerError)) or any(
            frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torchvision")
            for frame in frames
        )


def _identity(finding: Finding) -> object:
    return finding.rule, finding.location, finding.message


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, SanitizerError | DetsanError)


def _short_traceback(error: BaseException) -> list[str]:
    """Return the user's own lines, and the last line of the message."""
    places = stacks.resolve(stacks.of_traceback(error.__traceback__))
    lines = [
        f"{place.nearby()}\n    {stacks.source_at(place).strip()}"
        for place in places
        if owner_of(place.file) == "user"
    ]
    summary = "".join(traceback.format_exception_only(error)).strip()
    first, *rest = summary.splitlines()
    message = [first, *["..."] * (len(rest) > 1), *rest[-1:]]  # a worker's has its whole traceback
    return [*lines, *message, "For the whole traceback, run %tb"]
