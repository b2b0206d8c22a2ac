"""Has a worker judge the traced batches, as soon as they are complete and again at the end."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from detsan.findings.proofs import DATA, Proof
from detsan.sanitizer.launcher.workers import Worker
from detsan.sanitizer.runtime.shared_folder import FIXED_TRUTH, SharedFolder
from detsan.sanitizer.trace import LOCK, SUFFIX, TraceResult

_QUIET_S = 10.0  # more batches may follow, and each judgment reads the annotations again
_FINISH_S, _REHEARSAL_S = 30.0, 120.0  # the longest wait after the command has ended
_POLL_S = 0.05
_FAILED = "detsan failed to judge the traced samples"


class TraceJudge:
    def __init__(self, folder: SharedFolder, is_guest: bool) -> None:
        self._folder, self._is_guest = folder, is_guest
        self._worker: Worker | None = None
        self.begin_anew()

    def begin_anew(self) -> None:
        """Forget the traced batches and their result."""
        self.close()
        for batch in self._folder.live.glob(f"*{SUFFIX}"):
            shutil.rmtree(batch, ignore_errors=True)
        self.result: TraceResult | None = None
        self._judged: object = None  # what the latest worker was started for
        self._seen: object = None
        self._changed_at = 0.0

    def poll(self, quiet_s: float = _QUIET_S) -> bool:
        """Take the worker's answer, or start one. Returns whether the result is up to date."""
        self._take_answer()
        batches = sorted(self._folder.live.glob(f"*{SUFFIX}"))
        state = batches, self._folder.is_claimed(FIXED_TRUTH)
        if not batches or (state == self._judged and self._worker is None):
            return True
        if state != self._seen:
            self._seen, self._changed_at = state, time.monotonic()
        is_quiet = time.monotonic() - self._changed_at >= quiet_s
        if self._worker is None and is_quiet and not any(map(is_being_traced, batches)):
            self._judged = state
            arguments = str(self._folder.live), "yes" * state[1], "yes" * self._is_guest
            self._worker = Worker(
                "trace.verdict", self._folder, arguments, bool(quiet_s), self._is_guest
            )
        return False

    def finish(self, wait: bool, is_rehearsal: bool) -> None:
        deadline = time.monotonic() + (_REHEARSAL_S if is_rehearsal else _FINISH_S) * wait
        with suppress(OSError):
            while not self.poll(quiet_s=0) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        if self.result is None and self._seen:
            self.result = TraceResult(Proof(DATA, "not made", "the run ended before the trace"))

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _take_answer(self) -> None:
        try:
            if not (self._worker and (answers := self._worker.answers(TraceResult))):
                return
            self.result = answers[0].nearby()
        except (OSError, ValueError):
            self.result = self.result or TraceResult(Proof(DATA, "not made", _FAILED))
        self.close()


def is_being_traced(batch: Path) -> bool:
    import fcntl

    try:
        with open(batch / LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
