"""The sanitizer as a Lightning callback."""

import sys
import textwrap
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detsan.api.extras import require_train_extra
from detsan.api.watching import sanitize
from detsan.findings import Finding, Location, Report
from detsan.findings.display import as_text
from detsan.findings.terminal import Terminal
from detsan.sanitizer.previews.page import without_secrets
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

    `report` holds the findings of the latest one. The Trainer's loggers get each finding as the
    metric `detsan/RULE`, and those that store text get its text too. Where the Trainer starts
    its ranks from this process, as with ddp_spawn, only their copies of the callback get a report.
    """

    def __init__(
        self,
        *,
        select: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
        on_error: OnError | None = None,
        checks: CheckMode | None = None,
        bundles: bool | None = None,
        check_annotations: bool | None = None,
        html: str | Path | None = None,
    ) -> None:
        self.report = Report()
        self._options: dict[str, Any] = {"select": select, "ignore": ignore, "on_error": on_error}
        self._options |= {"checks": checks, "bundles": bundles, "html": html}
        self._options |= {"check_annotations": check_annotations}
        self._watching = ExitStack()
        self._logged: set[tuple[str, Location | None]] = set()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._logged = set()
        self._watching.callback(self._log_new, trainer)  # the block's end has findings too
        self.report = self._watching.enter_context(sanitize(**self._options))

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._log_new(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._watching.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._watching.__exit__(type(exception), exception, exception.__traceback__)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the active session: each spawned rank gets a copy and starts its own."""
        return vars(self) | {"_watching": ExitStack()}

    def _log_new(self, trainer: Any) -> None:
        for finding in list(self.report.findings):
            if (key := (finding.rule, finding.location)) not in self._logged:
                self._logged.add(key)
                for logger in trainer.loggers if trainer.is_global_zero else ():
                    _log(logger, without_secrets(finding, sys.argv), trainer.global_step)


def _log(logger: Any, finding: Finding, step: int) -> None:
    """Send a finding to one of Lightning's loggers. They share no method for text."""
    name, text = f"detsan/{finding.rule}", as_text(lambda terminal: terminal.finding(finding))
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    try:
        logger.log_metrics({name: finding.count}, step)
        if "TensorBoardLogger" in kinds:  # it renders Markdown, in which this is a block of code
            logger.experiment.add_text(name, textwrap.indent(text, "    "), step)
        elif "WandbLogger" in kinds:
            logger.log_text(f"{name}/text", ["finding"], [[text]], step=step)
        elif "MLFlowLogger" in kinds:
            logger.experiment.log_text(logger.run_id, text, f"{name}-step-{step}.txt")
    except Exception as error:  # a logger's failure must not end the run, or hide its error
        Terminal(sys.stderr).status(f"{type(logger).__name__} did not take {name}: {error!r}")
