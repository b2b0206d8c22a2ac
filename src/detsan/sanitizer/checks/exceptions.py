"""Giving an exception its step and its samples."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Finding
from detsan.logs import exceptions
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.attribution.values import owners_of_index
from detsan.sanitizer.checks.nonfinite.check import NonFiniteCheck
from detsan.sanitizer.checks.ranks.check import RankCheck
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.loaders import LoadFailure
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call, NotRepeatableError, SoloMode, rerun
from detsan.sanitizer.recording.timeline import LoaderPass

_OUTSIZED = 2.0  # times the batch's median
_MAY_COME_OF_NAN = (ArithmeticError, AssertionError, RuntimeError, ValueError)
_BOUNDS = re.compile(r"index (\d+) is out of bounds for dimension \d+ with size (\d+)")
_CAUGHT = "The script caught this and went on, without that batch."


class ExceptionCheck:
    def __init__(self, context: Context, numerics: NonFiniteCheck, ranks: RankCheck) -> None:
        self._context, self._numerics, self._ranks = context, numerics, ranks
        self._loading: tuple[int, PendingFinding] | None = None  # by the exception's id

    def load_failed(self, error: Exception, failure: LoadFailure, loader_pass: LoaderPass) -> None:
        """Whether it ends the run is not known yet."""
        self.survived()
        finding = failure.finding or exceptions.finding_for_exception(
            failure.kinds, failure.message, True
        )
        finding = replace(finding, stack=(*stacks.resolve(stacks.capture()), *failure.stack))
        samples = tuple(filter(None, [failure.sample]))
        blame = Attribution(samples, evidence={"batch": [vars(sample) for sample in failure.batch]})
        step_info = self._context.timeline.step_info(loader_pass, loader_pass.served)
        pending = PendingFinding(finding, blame=lambda: blame, step_info=step_info)
        if failure.finding:
            self._context.reporter.submit(pending)
        else:
            self._loading = id(error), pending

    def survived(self) -> None:
        if self._loading:
            (_, pending), self._loading = self._loading, None
            finding = replace(pending.finding, severity="warning", notes=(_CAUGHT,))
            self._context.reporter.submit(replace(pending, finding=finding))

    def forget(self) -> None:
        self._loading = None

    def ended_by(self, error: BaseException) -> None:
        reporter, chain = self._context.reporter, list(_chain(error))
        if self._loading and self._loading[0] in map(id, chain):
            (_, pending), self._loading = self._loading, None
            reporter.submit(pending)
            return
        self.survived()
        if reporter.stopping or any(isinstance(e, SanitizerError | DetsanError) for e in chain):
            return
        kinds = [kind.__name__ for kind in type(error).__mro__]
        if "SignalException" in kinds:  # how torchrun takes Ctrl-C and SIGTERM
            return
        finding = exceptions.finding_for_exception(kinds, str(error))
        frames = stacks.frames_of(error.__traceback__)
        is_secondary = exceptions.is_secondary(kinds, str(error))
        if (
            finding.rule == "uncaught-exception"
            and isinstance(error, _MAY_COME_OF_NAN)
            and not is_secondary
        ):
            reporter.submit_if_any(self._numerics.cause_of_ending(frames))
        pending = PendingFinding(
            finding, stacks.of_traceback(error.__traceback__), is_secondary=is_secondary
        )
        pending.frame = next(filter(stacks.is_users, frames), None)
        if not is_secondary:
            pending.blame = partial(self._blame, finding, error)
        reporter.submit(pending)
        if is_secondary:
            self._ranks.lost_peer(pending.stack)

    def _blame(self, finding: Finding, error: BaseException) -> Attribution:
        finder, call = self._context.finder, self._context.calls.latest
        blame = None
        if finding.rule == "out-of-memory":
            blame = finder.by_evidence(call, _outsized, "its size")
        elif finding.rule in ("model-config", "library-bug"):
            blame = finder.nobody(finder.batch_of(call), "this does not depend on the data")
        elif call and call.raised == id(error) and not self._context.reporter.stopping:
            blame = finder.by_rerunning(call, partial(self._recurs, call, type(error)))
        if blame is None and (bounds := _BOUNDS.search(str(error))):
            owners = partial(_owners_of_index, int(bounds[1]), int(bounds[2]))
            calls = self._context.calls.of_step()
            blame = finder.in_one_batch(calls, owners, "the offending value")
        return blame or finder.unknown(finder.batch_of(call))

    def _recurs(self, call: Call, kind: type[BaseException], inputs: Any) -> bool:
        try:
            with self._context.investigating():
                rerun(call, inputs, SoloMode())
        except NotRepeatableError:
            raise
        except Exception as error:
            return type(error) is kind
        return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _owners_of_index(index: int, size: int, layout: Layout) -> set[int]:
    """For a Python number, which torch checks itself. One value is weak evidence, so it must
    lead to one sample, and be no more than a rounding past the axis.
    """
    if index != size:
        return set()
    entry = torch.tensor([index])
    owners = owners_of_index(layout, entry, entry == index, size, layout.image_sides())
    return owners if len(owners) == 1 else set()


def _outsized(layout: Layout) -> set[int]:
    """The sample with far more objects or pixels than the others, if there is one."""
    samples = [layout.tensors_of(position) for position in range(layout.size)]
    objects = [max((len(t) for t in own if t.dim() == 2), default=0) for own in samples]
    values = [sum(tensor.numel() for tensor in own) for own in samples]
    for sizes in (objects, values):
        *others, largest = sorted(sizes)
        if others and largest > max(_OUTSIZED * median(others), 32):
            return {sizes.index(largest)}
    return set()
