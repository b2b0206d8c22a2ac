"""The sanitizer as a Lightning callback."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any

from detsan.api.extras import require_train_extra
from detsan.api.watching import sanitize
from detsan.findings import Report
from detsan.sanitizer.runtime.settings import CheckMode, OnError

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning has two package names, and each refuses the other's callbacks.
    _OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    require_train_extra("detsan.SanitizerCallback", () if _OLD_NAME else ("lightning",))
    Callback = import_module("pytorch_lightning" if _OLD_NAME else "lightning.pytorch").Callback


class SanitizerCallback(Callback):
    """Watches each fit, validation or test of a Trainer, as `detsan.sanitize` watches a block.

    `report` holds the findings of the latest one.
    """

    def __init__(
        self,
        *,
        select: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
        on_error: OnError | None = None,
        checks: CheckMode | None = None,
        bundles: bool | None = None,
    ) -> None:
        self.report = Report()
        self._options: dict[str, Any] = {"select": select, "ignore": ignore, "on_error": on_error}
        self._options |= {"checks": checks, "bundles": bundles}
        self._watching = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.report = self._watching.enter_context(sanitize(**self._options))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._watching.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._watching.__exit__(type(exception), exception, exception.__traceback__)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the active session: each spawned rank gets a copy and starts its own."""
        return vars(self) | {"_watching": ExitStack()}
