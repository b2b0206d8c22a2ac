"""What the engine passes to the hooks of checks."""

from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

from torch import Tensor, nn

from detsan.findings import Finding, Location, Sample
from detsan.sanitizer.internals import Arguments, Node
from detsan.sanitizer.recording import graph
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.stacks import Stack


@dataclass(slots=True)
class Forward:
    """A module call, with the script's own objects. Only `call` may be kept."""

    module: nn.Module
    args: Arguments
    kwargs: dict[str, Any]
    call: Call


@dataclass
class Backward:
    root: Tensor | None  # what went backward, if that is a single number
    loss: Tensor | None  # the same, before GradScaler scaled it
    stack: Stack

    @property
    def is_scaled(self) -> bool:
        return self.loss is not self.root

    @cached_property
    def top_nodes(self) -> dict[Node, bool]:
        """The top of the graph, as `graph.top_of` gives it."""
        return graph.top_of(None if self.root is None else self.root.grad_fn)


@dataclass(frozen=True)
class LoadFailure:
    """What is known where a sample fails to load. It can be pickled, to leave a worker."""

    kinds: tuple[str, ...]  # the exception's classes, its own first
    message: str
    stack: tuple[Location, ...]
    sample: Sample | None
    batch: tuple[Sample, ...] = ()
    keys: tuple[Any, ...] = ()  # the sampler's, for the same batch
    finding: Finding | None = None  # if it was one of our own checks that raised


@dataclass(frozen=True)
class Failure:
    frames: list[FrameType]  # innermost first
    error: Exception | None = None  # None if the script exits with a failing status
    finding: Finding | None = None  # what the exception's text shows
    is_secondary: bool = False  # probably the result of another process's failure
    is_from_loader: bool = False
