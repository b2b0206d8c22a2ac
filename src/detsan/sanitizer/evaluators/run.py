"""What the review of a scoring needs to know about the run around it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from detsan.detection.adapters.limits import Limit
from detsan.findings import Finding
from detsan.sanitizer.evaluators.scoring import Site
from detsan.sanitizer.runtime.patches import Function


@dataclass
class Predicted:
    """What this process has predicted since its latest training step."""

    count: int = 0  # of images. An image that is predicted twice counts twice
    indices: set[int] = field(default_factory=set)  # in their dataset, where a loader served them
    sizes_hw: dict[tuple[int, int], None] = field(default_factory=dict)
    limit: Limit | None = None  # of the model
    site: Site = ()  # of the call that had this limit


class Run(Protocol):
    @property
    def is_watching(self) -> bool: ...

    @property
    def steps(self) -> int | None:
        """The training steps so far. None in a process that cannot train."""

    @property
    def world_size(self) -> int: ...

    @property
    def is_rehearsal(self) -> bool: ...

    @property
    def predicted(self) -> Predicted: ...

    @property
    def findings(self) -> Sequence[Finding]: ...

    def report(self, finding: Finding) -> None: ...

    def shield(self) -> AbstractContextManager[None]:
        """In this block, a bug of ours never ends the run."""


def followed_by(then: Callable[..., None], run: Run, original: Function) -> Function:
    """A method that, if it succeeds, gives its result and its positional arguments to `then`."""

    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if run.is_watching:
            with run.shield():
                then(result, *args)
        return result

    return method
