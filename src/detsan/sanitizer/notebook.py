"""`%load_ext detsan`: watching the cells of a notebook.

The cells share one session, as the lines of a script do, so that a validation is compared with the
training of an earlier cell. But each cell has its own report. The session starts anew after an
error, and when a cell that has trained or had findings runs again: its code may have been fixed.
"""

import atexit
import sys
import traceback
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from detsan.errors import DetsanError, SanitizerError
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
        self._undo = ExitStack()
        self._block = self._undo.enter_context(Block(replace(settings, is_interactive=True)))
        self._start_session()
        self._depth = 1  # of cells that run other cells, as %%capture does
        self._begin_cell(set())
        for event, hook in ("pre_run_cell", self._before), ("post_run_cell", self._after):
            shell.events.register(event, hook)
            self._undo.callback(shell.events.unregister, event, hook)
        self._undo.enter_context(Patches()).wrap(shell, "showtraceback", self._explaining)
        atexit.register(self.close)
        self._undo.callback(atexit.unregister, self.close)

    def close(self) -> None:
        self._undo.close()

    def _start_session(self) -> None:
        self._session = self._block.start_session()
        self._restarting_cells: set[str] = set()

    def _begin_cell(self, names: set[str]) -> None:
        self._cell = names
        self._ending: type[BaseException] | None = None
        self._totals = replace(self._session.engine.states.totals)
        reporter = self._session.engine.main_reporter
        reporter.include([])
        reporter.blind_spots, reporter.assumptions = [], {}
        self._earlier = list(reporter.report.findings)
        self._block.begin_anew()

    def _before(self, info: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            # An edited cell keeps its id, where the frontend sends one.
            names = {info.raw_cell, getattr(info, "cell_id", None) or info.raw_cell}
            if self._session.is_stopping or not self._restarting_cells.isdisjoint(names):
                self._start_session()
            self._begin_cell(names)

    def _after(self, result: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or not self._block.is_in_own_process:
            return
        # The end of each cell gives its verdicts again, so only repeats before it count.
        repeated = {_identity(f) for f in self._session.report.findings if f not in self._earlier}
        self._session.finish()
        old = {_identity(f): f for f in self._earlier if _identity(f) not in repeated}
        findings = [f for f in self._session.report.findings if _identity(f) not in old]
        work = self._work()
        report = Report(findings, {**self._session.report.summary, **work.counts()})
        self._block.conclude(report, self._ending)
        if work.steps or report.findings:
            self._restarting_cells |= self._cell
        is_proven = any(proof["status"] != "not made" for proof in report.summary["proofs"])
        if work.steps or work.batches or report.findings or is_proven:
            report.summary["not_seen"] += self._blind_spots(list(old.values()))
            self.report = report
            show_last_lines(report)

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
            if error is None or self._ending or not self._is_about_training(error):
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
