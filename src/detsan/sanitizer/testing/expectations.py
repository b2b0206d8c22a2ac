"""The blocks in which a test expects an exception: `pytest.raises` and `assertRaises`.

Their input is bad on purpose, and they need the exception that the code itself raises. So nothing
is reported or stopped in them, unless it is our own error that they expect.
"""

import sys
from functools import partial
from typing import Any

from detsan.errors import SanitizerError
from detsan.findings import Finding
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.runtime.patches import Function, Patches

__unittest = True  # unittest leaves this file out of its tracebacks

# Each context manager's module and name, and the attribute that has the expected types.
_CONTEXTS = (
    ("_pytest.raises", "RaisesExc", "expected_exceptions"),
    ("_pytest.python_api", "RaisesContext", "expected_exception"),  # before pytest 8.4
    ("unittest.case", "_AssertRaisesContext", "expected"),
)
_NOT_SEEN = "the code that a test expects to fail"


class Expectations:
    def __init__(self, engine: Engine, patches: Patches) -> None:
        self._engine, self._reporter = engine, engine.main_reporter
        self._open = 0  # blocks that expect another exception than ours
        self._has_stood_aside = False
        self._caught: list[Finding] = []
        for module, name, attribute in _CONTEXTS:
            if context := getattr(sys.modules.get(module), name, None):
                patches.wrap(context, "__enter__", partial(self._entering, attribute))
                patches.wrap(context, "__exit__", partial(self._leaving, attribute))

    def has_caught(self, finding: Finding) -> bool:
        return any((f.rule, f.location) == (finding.rule, finding.location) for f in self._caught)

    def stand_aside(self) -> None:
        self._settle()
        self._open += 1
        self._reporter.is_muted = self._has_stood_aside = True
        self._reporter.cannot_see(_NOT_SEEN)

    def end_test(self) -> None:
        """Some checks give their verdict last, and would give it on the input that was bad."""
        self._settle()
        self._reporter.is_muted = self._has_stood_aside

    def _entering(self, attribute: str, original: Function) -> Function:
        def enter(context: Any) -> Any:
            if not _expects_ours(getattr(context, attribute, ())):
                self.stand_aside()
            return original(context)

        return enter

    def _leaving(self, attribute: str, original: Function) -> Function:
        def leave(context: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            __tracebackhide__ = True
            self._settle()
            if not _expects_ours(getattr(context, attribute, ())):
                self._open -= 1
                self._reporter.is_muted = self._open > 0
            elif ours := self._take_error(error):
                return original(context, type(ours), ours, ours.__traceback__)
            return original(context, kind, error, traceback)

        return leave

    def _take_error(self, error: BaseException | None) -> SanitizerError | None:
        """End the stop. The block may be over before the safe point at which it would be raised."""
        stopper = self._engine.stopper
        if (cause := stopper.cause) is None or not isinstance(error, SanitizerError | None):
            return None
        try:
            raise error or SanitizerError(str(cause))
        except SanitizerError as raised:
            raised.args, raised.finding = (str(cause),), cause
            self._caught.append(cause)
            stopper.resume()
            return raised

    def _settle(self) -> None:
        with self._engine.shield():
            self._engine.flush()
            self._engine.run_later()


def _expects_ours(expected: object) -> bool:
    return SanitizerError in (expected if isinstance(expected, tuple) else (expected,))
