"""The base class of checks. It imports no torch, so that a plugin can be loaded anywhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel
    from torch.optim import Optimizer

    from detsan.findings import Finding
    from detsan.sanitizer.engine.engine import Engine
    from detsan.sanitizer.engine.events import (
        Backward,
        Failure,
        Fetch,
        Forward,
        LoadFailure,
        Served,
    )
    from detsan.sanitizer.engine.loads import Load
    from detsan.sanitizer.engine.pending import PendingFinding
    from detsan.sanitizer.recording.checkpoints import Checkpoint
    from detsan.sanitizer.recording.timeline import LoaderPass

_Hook = TypeVar("_Hook", bound=Callable[..., None])


def sampled(hook: _Hook) -> _Hook:
    """Call this hook only in sampled steps: the first of each pass, and then ever fewer."""
    vars(hook)["is_sampled"] = True
    return hook


class Check:
    """Watches a run through the hooks that it overrides. There is one instance per process.

    A check must not change the objects that it gets, keep them alive, or wait for a device. If a
    hook raises, the user gets a `check-failed` note and the run goes on.
    """

    covers = ""  # for the last line of a run, in case this torch lacks what `start` needs
    runs_under_trainer = True  # false for what `detsan train` checks itself, or rules out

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

    def keep_sampling(self, steps: int) -> None:
        """Make this step and the next `steps` sampled ones, as to follow up a suspicion."""
        state = self.engine.state
        state.is_sampled = state.samples_update = True
        state.sampled_until = max(state.sampled_until, state.timeline.steps + steps + 1)

    def pause_hooks(self, *hooks: Callable[..., None]) -> None:
        """Stop the calls of these hooks, in all threads. By default, of all hooks of a step."""
        self.engine.hooks.set_paused(self, hooks, True)

    def resume_hooks(self, *hooks: Callable[..., None]) -> None:
        self.engine.hooks.set_paused(self, hooks, False)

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

    def init_state(self) -> None:
        """Set up what the check remembers: before `start`, and again in a forked child.

        The child keeps the old values alive, since freeing a CUDA tensor there may abort.
        """

    def take_over(self, earlier: Any) -> None:
        """After `start`: keep what still holds of what this check knew in the engine before."""

    def on_fetch(self, fetch: Fetch) -> None:
        """A map-style dataset is about to load a batch's samples, perhaps in a worker."""

    def before_batch(self, loader_pass: LoaderPass) -> None:
        """The script asks a loader for a batch, and so has finished with the previous one."""

    def on_batch(self, served: Served) -> None:
        """A loader has served a batch."""

    def on_pass_end(self, loader_pass: LoaderPass) -> None:
        """A pass has run out, or the script has left it, or the run ends. It comes once per pass.

        A script that fetches ahead may still work on the last batch.
        """

    def on_load_exception(self, error: BaseException, facts: dict[str, Any]) -> None:
        """Loading has raised in this process, perhaps a worker. `facts` go to `on_load_error`."""

    def on_load_error(self, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        """A loader has raised. The script may still catch the exception."""

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A module that was given to `engine.watch_inner` is called from inside another."""

    def on_helper_output(self, output: Any) -> None:
        """An outermost module with no parameters and no gradients has returned: a postprocessor.

        It is emitted only while `engine.watches_helpers` is set.
        """

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The script has read a file that holds weights or optimizer state."""

    def on_load(self, load: Load) -> None:
        """A state dict has been loaded into a module, and `engine.origins` knows of it."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer has been built."""

    def on_trial_end(self) -> None:
        """A sweep builds the optimizer of its next trial. The timeline is still at the last one."""

    def on_wrap(self, wrapper: DistributedDataParallel) -> None:
        """A model has been wrapped for data-parallel training."""

    def before_read(self) -> None:
        """The last chance to `read` in this transfer, for a check that has set `has_deferred`."""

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


HOOKS = tuple(name for name in vars(Check) if name.startswith(("on_", "before_", "after_", "fin")))
STEP_HOOKS = (
    *("on_fetch", "before_batch", "on_batch", "on_pass_end"),
    *("on_forward", "on_inner_forward", "on_output", "before_backward", "after_backward"),
    *("before_step", "after_step", "before_read"),
)
