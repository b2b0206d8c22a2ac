"""What all the checks of one session share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from detsan.sanitizer.attribution.finder import SampleFinder
from detsan.sanitizer.checks.operators.guard import Guard
from detsan.sanitizer.checks.operators.op_call import Violation
from detsan.sanitizer.engine.reporter import Reporter
from detsan.sanitizer.internals import Kernels
from detsan.sanitizer.recording.calls import CallLog
from detsan.sanitizer.recording.timeline import Timeline


@dataclass
class Context:
    timeline: Timeline
    calls: CallLog
    finder: SampleFinder
    reporter: Reporter
    kernels: Kernels
    guard: Guard
    watching: bool = True  # false while we run the user's code ourselves, and after the session
    loading_thread: int | None = None

    @property
    def loading(self) -> bool:
        """Whether a dataset's own code is running, in this thread."""
        return self.guard.in_dataset and self.loading_thread == threading.get_ident()

    @contextmanager
    def investigating(self) -> Iterator[list[Violation]]:
        """Run the user's code unwatched. The guard still stops a bad kernel, and lists why."""
        was_watching, self.watching = self.watching, False
        try:
            with self.guard.probing() as violations:
                yield violations
        finally:
            self.watching = was_watching
