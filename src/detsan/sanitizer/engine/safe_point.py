"""A place in the training loop at which a finding may be looked into, and the run stopped."""

from detsan.errors import SanitizerError
from detsan.sanitizer.checks.operators.check import OperatorCheck
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.stopping import Stopper


class SafePoint:
    """Before and after its block, it reports what is waiting and stops the run if that is due.

    A failure of the block itself, which holds our checks, becomes a note.
    """

    def __init__(self, context: Context, violations: OperatorCheck, stopper: Stopper) -> None:
        self._context, self._violations, self._stopper = context, violations, stopper

    def after_flush(self) -> "SafePoint":
        """Judge the deferred checks first."""
        try:
            self._context.guard.flush()
        except Exception as error:
            self._context.reporter.own_failure(error)
        return self

    def __enter__(self) -> None:
        self._violations.settle()
        self._stopper.stop_if_due()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            if isinstance(error, SanitizerError) or not isinstance(error, Exception):
                return False
            self._context.reporter.own_failure(error)
        self.__enter__()
        return True
