"""Watching the evaluators of a process that never imports torch, and so has no session."""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

from detsan.findings import Finding
from detsan.sanitizer.evaluators.coco import CocoWatcher
from detsan.sanitizer.evaluators.review import Reviewer
from detsan.sanitizer.evaluators.run import Predicted
from detsan.sanitizer.runtime.ownership import choose_location
from detsan.sanitizer.runtime.patches import Patches
from detsan.sanitizer.runtime.suppression import is_suppressed


class StandaloneRun:
    steps = None
    world_size = 1

    def __init__(self, warn: Callable[[Finding], None], is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self.predicted = Predicted()
        self.findings: list[Finding] = []
        self._warn, self._reviewer = warn, Reviewer(self)
        self._watcher = CocoWatcher(self._reviewer, Patches())
        atexit.register(self._finish)

    @property
    def is_watching(self) -> bool:
        return "torch" not in sys.modules  # from then on, the session watches

    def watch(self, module: ModuleType) -> None:
        with self.shield():
            self._watcher.watch(module)

    def report(self, finding: Finding) -> None:
        location, library = choose_location(finding.stack)
        self.findings.append(finding)
        if not is_suppressed(finding.rule, location):
            self._warn(replace(finding, location=location, origin=library))

    @contextmanager
    def shield(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(Finding("check-failed", f"{type(error).__name__}: {error}"))

    def _finish(self) -> None:
        with self.shield():
            self._reviewer.finish(has_trained_weights=True)
