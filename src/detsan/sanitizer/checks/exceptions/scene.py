"""The values at an exception, and the values at the same lines when a sample passes."""

import ast
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from detsan.findings import Finding
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.checks.exceptions.expressions import FailedFrame
from detsan.sanitizer.checks.exceptions.values import Value, summarize
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.peeking import UNKNOWN, peek, reduced
from detsan.sanitizer.runtime.signals import suppress_own

_MAX_FRAMES = 3  # of the script, and as many of its libraries
_MAX_VARIABLES = 200  # per frame
_MAX_FIELDS = 16
_MAX_VISITS = 4  # of one line, in one passing run
_MAX_DESCRIBED = 4
_MAX_SOURCE = 60

Function = tuple[str, str, int]  # its file, name and first line, which a worker shares


class Variable(NamedTuple):
    """An expression at a line. Its source is shown and compared, but never interpreted."""

    function: Function
    line: int
    source: str

    def __str__(self) -> str:
        is_long = len(self.source) > _MAX_SOURCE
        return f"`{self.source[:_MAX_SOURCE]}{'...' * is_long}`"


Values = dict[Variable, Value]


@dataclass
class Scene:
    """The values in the failing frames, innermost first. It can be pickled, to leave a worker."""

    kinds: Sequence[str]  # the exception's classes
    message: str
    used: Values = field(default_factory=dict)  # by the expression that failed
    held: Values = field(default_factory=dict)  # those, and the frames' other variables

    @property
    def own(self) -> Values:
        """The used values in the script's own words, unless only libraries are running."""
        outermost = [variable.function for variable in self.used][-1:]
        return {name: value for name, value in self.used.items() if name.function in outermost}

    def record(self, frames: list[FailedFrame]) -> None:
        """Summarize the frames that `examined` has chosen."""
        is_failing = True  # as far out as the script's innermost frame
        for frame in frames:
            function = _function_of(frame.frame.f_code)
            operands = [(n, v) for n, v in frame.operands if _has_variable(n)]
            used = {ast.unparse(node): value for node, value in operands}
            for source, value in (used | dict(_variables_in(frame))).items():
                if summary := summarize(value):
                    self.held[variable := Variable(function, frame.line, source)] = summary
                    if is_failing and source in used:
                        self.used[variable] = summary
            is_failing &= not stacks.is_users(frame.frame)


def examined(frames: list[FailedFrame]) -> list[FailedFrame]:
    """Return the innermost frames of the script and of the libraries that it called."""
    counts: Counter[bool] = Counter()
    chosen = []
    for frame in frames:
        is_users = stacks.is_users(frame.frame)
        if stacks.is_foreign(frame.frame) and (is_users or not counts[True]):
            counts[is_users] += 1
            chosen += [frame] * (counts[is_users] <= _MAX_FRAMES)
    return chosen


def _has_variable(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Name) for part in ast.walk(node))


def _variables_in(frame: FailedFrame) -> Iterator[tuple[str, Any]]:
    names = (name for name in frame.variables if name.isidentifier() and name[:2] != "__")
    for name in islice(names, _MAX_VARIABLES):
        yield name, (value := reduced(frame.variables[name]))
        if type(value) is dict and len(value) <= _MAX_FIELDS:
            yield from ((f"{name}[{k!r}]", v) for k, v in value.items() if type(k) is str)


def _function_of(code: CodeType) -> Function:
    return code.co_filename, code.co_name, code.co_firstlineno


class PassingRuns:
    """What a scene's variables hold when the same code runs on samples that pass."""

    def __init__(self, scene: Scene) -> None:
        self.runs: list[Values] = []
        self._wanted: dict[Function, list[Variable]] = defaultdict(list)
        for variable in scene.held:
            self._wanted[variable.function].append(variable)

    def of(self, variable: Variable) -> Value | None:
        """Return the variable's value in the first run that had it."""
        return next((run[variable] for run in self.runs if variable in run), None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the variables in this block. They are kept only if it raises nothing."""
        seen: Values = {}
        visits: Counter[Function] = Counter()

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            return on_event if _function_of(frame.f_code) in self._wanted else None

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            wanted = self._wanted[function := _function_of(frame.f_code)]
            if event == "return":  # a line that raises is never reached
                _read(frame, [variable for variable in wanted if variable not in seen], seen)
            elif frame.f_lineno == wanted[0].line and visits[function] < _MAX_VISITS:
                visits[function] += 1
                _read(frame, wanted, seen)
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
        self.runs.append(seen)


def _read(frame: FrameType, variables: list[Variable], seen: Values) -> None:
    scope = frame.f_globals | dict(frame.f_locals) if variables else {}
    for variable in variables:
        with suppress_own(Exception):  # it would be raised in the script's frame
            value = peek(ast.parse(variable.source, mode="eval").body, scope)
            if value is not UNKNOWN and (summary := summarize(value)):
                seen[variable] = summary


def describe(scene: Scene, passing: PassingRuns) -> tuple[str, ...]:
    """Return notes on the values that the failing line used, the unusual ones first."""

    def differs(variable: Variable) -> bool:
        other, value = passing.of(variable), scene.used[variable]
        return other is not None and (other.kind, other.text) != (value.kind, value.text)

    def rank(variable: Variable) -> tuple[bool, bool]:
        value = scene.used[variable]
        return not (value.is_empty or value.kind == "none"), not differs(variable)

    shown = [variable for variable, value in scene.own.items() if value.kind != "text"]
    shown = sorted(shown, key=rank)[:_MAX_DESCRIBED]
    here = "; ".join(f"{each} is {scene.used[each].text}" for each in shown)
    others = ((each, passing.of(each)) for each in filter(differs, shown))
    there = "; ".join(f"{each} is {other.text}" for each, other in others if other)
    notes = here and f"At the failure, {here}.", there and f"For a sample that passes, {there}."
    return tuple(filter(None, notes))


@dataclass
class Context:
    """What the run knows besides the failing frames."""

    passing: PassingRuns
    is_loading: bool = False  # a sample, in a dataset's own code
    is_collating: bool = False
    is_evaluating: bool = False  # a model has just predicted
    class_count: int | None = None  # of that model
    layout: Layout | None = None  # of the batch
    # The positions that fail alone. It is empty if all of them fail, and None if it is not known.
    blamed: frozenset[int] | None = None


@dataclass(frozen=True)
class Cause:
    """A cause, and at most one way to tell whose fault it is."""

    finding: Finding
    positions: frozenset[int] = frozenset()  # in the batch
    is_faulty: Callable[[Any], bool] | None = None  # a test of a dataset's sample
    is_nobodys: bool = False
