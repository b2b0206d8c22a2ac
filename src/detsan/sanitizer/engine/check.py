"""The base class of checks. It imports no torch, so that a plugin can be loaded anywhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import nn
    from torch.optim import Optimizer

    from detsan.findings import Finding
    from detsan.sanitizer.attribution.batches import ServedBatch
    from detsan.sanitizer.engine.engine import Engine
    from detsan.sanitizer.engine.events import Backward, Failure, Forward, LoadFailure
    from detsan.sanitizer.engine.pending import PendingFinding
    from detsan.sanitizer.recording.timeline import LoaderPass


class Check:
    """Watches a run through the hooks that it overrides. There is one instance per process.

    A check must not change the objects that it gets, keep them alive, or wait for a device. If a
    hook raises, the user gets a `check-failed` note and the run goes on.
    """

    covers = ""  # for the last line of a run, in case this torch lacks what `start` needs

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def report(self, finding: Finding) -> None:
        """Report a finding at the user's current line and step."""
        self.engine.report(finding)

    def read(self, tensors: Sequence[Any], then: Callable[[list[NDArray[Any]]], None]) -> None:
        """Ask for the values of small tensors. `then` gets them as NumPy arrays.

        The engine reads what all checks have asked for in one transfer, just before and just after
        each backward pass.
        """
        state = self.engine.state
        state.streams.note(tensors)
        state.reads.append((tensors, then))

    # The hooks that docs/extending.md promises to plugins

    def start(self) -> None:
        """The run begins."""

    def before_backward(self, backward: Backward) -> None:
        """A backward pass is about to begin."""

    def after_backward(self, backward: Backward) -> None:
        """The gradients have been computed."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The optimizer is about to use the gradients. Its closure, if any, has run."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The optimizer has changed the weights."""

    def on_forward(self, forward: Forward) -> None:
        """A model or a loss module is called from outside any other module."""

    def on_output(self, forward: Forward, output: Any) -> None:
        """That call has returned."""

    def finish(self) -> None:
        """The run ends, in whichever way."""

    # The hooks of detsan's own checks

    def before_batch(self, loader_pass: LoaderPass) -> None:
        """The script asks a loader for a batch, and so has finished with the previous one."""

    def on_batch(self, batch: ServedBatch, data: Any) -> None:
        """A loader has served `data`."""

    def on_load_error(self, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        """A loader has raised. The script may still catch the exception."""

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A module that was given to `engine.watch_inner` is called from inside another."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer has been built."""

    def before_read(self) -> None:
        """The last chance to `read` in this transfer."""

    def after_warmup(self) -> None:
        """The first steps are over. Remove the operator hooks that they have shown no need for."""

    def on_release(self) -> None:
        """No loop is running. Drop what is kept of its last step."""

    def on_failure(self, failure: Failure) -> None:
        """An exception or a failing exit status is ending the run."""

    def on_interrupt(self) -> None:
        """Ctrl-C is ending the run."""

    def find_cause(self, symptom: PendingFinding) -> PendingFinding | None:
        """Return the finding to report in place of another check's, if its cause can be shown."""
        return None

    def on_fork(self) -> None:
        """This is now a forked child. The engine has already dropped the step's state."""
