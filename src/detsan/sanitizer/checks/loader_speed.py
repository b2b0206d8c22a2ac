"""A training loop that spends most of its time waiting for its loader."""

from time import perf_counter

from detsan.findings import Finding
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Served
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo

_MOST = 0.5
_CERTAIN_S = 60  # of waiting. Before that, a cache may still be filling.
# A short run needs many long waits, which a busy machine or one stall does not give.
_LONG_S = 0.03
_LONGEST_S = 0.15  # that one wait counts for
_SHORT_RUN_S = 1.5


class LoaderSpeedCheck(Check):
    """Times the waits for batches. An epoch's first two are left out, while workers start."""

    runs_under_trainer = False

    def init_state(self) -> None:
        self._pass_id = self._batches = 0
        self._asked_at = self._served_at = 0.0
        self._waited_s = self._long_waits_s = self._total_s = 0.0
        self._place: tuple[stacks.Stack, StepInfo, bool] | None = None
        self._is_over = False

    def before_batch(self, loader_pass: LoaderPass) -> None:
        self._asked_at = perf_counter()

    def on_batch(self, served: Served) -> None:
        batch, loader_pass = served.record, served.loader_pass
        if not loader_pass.is_training or self._is_over:
            return
        now, previous = perf_counter(), self._served_at
        is_next = self._pass_id == id(loader_pass) and batch.number > 1
        self._pass_id, self._served_at = id(loader_pass), now
        if not is_next or self._asked_at < previous:  # a prefetching thread's wait is not timed
            return
        wait = now - self._asked_at
        self._batches += 1
        self._waited_s += wait
        self._total_s += now - previous
        if wait > _LONG_S:
            self._long_waits_s += min(wait, _LONGEST_S)
        if self._place is None:
            step_info = self.engine.state.timeline.step_info()
            self._place = stacks.capture(), step_info, loader_pass.prefetched > 0
        if self._waited_s > _CERTAIN_S and self._batches > 100:
            self._report()

    def finish(self) -> None:
        if self._long_waits_s > _SHORT_RUN_S:
            self._report()

    def _report(self) -> None:
        if self._is_over or self._place is None or self._waited_s <= _MOST * self._total_s:
            return
        self._is_over, (stack, step_info, has_workers) = True, self._place
        share, wait_ms = self._waited_s / self._total_s, 1000 * self._waited_s / self._batches
        step_ms = 1000 * self._total_s / self._batches - wait_ms
        finding = Finding(
            "loader-slow",
            f"{share:.0%} of the training time went to waiting for the loader: "
            f"{wait_ms:,.0f} ms per batch, against {step_ms:,.0f} ms for the step",
            help="" if has_workers else "Set num_workers, so that batches load during the step.",
            evidence={
                "batches": self._batches,
                "waited_s": self._waited_s,
                "total_s": self._total_s,
            },
        )
        self.engine.submit(PendingFinding(finding, stack, step_info=step_info))
