"""Finding the expression that failed in a frame, and the values that it used."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import FrameType, TracebackType
from typing import Any

from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.peeking import UNKNOWN, Scope, peek, syntax_of

Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of a start and of an end


@dataclass
class FailedFrame:
    """One frame of a traceback."""

    frame: FrameType
    line: int
    offset: int  # of the instruction that failed

    @cached_property
    def variables(self) -> dict[str, Any]:
        return stacks.variables_of(self.frame)

    @cached_property
    def scope(self) -> Scope:
        return self.frame.f_globals | self.variables

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """The parts of the failing expression, outermost first. Empty if there is no source."""
        path = _path_to(syntax_of(self.frame.f_code.co_filename), self._span())
        return [node for root in _failing_parts(path) for node in ast.walk(root)]

    @cached_property
    def operands(self) -> list[tuple[ast.expr, Any]]:
        """Those parts whose value is known, with the value."""
        parts = (node for node in self.nodes if isinstance(node, ast.expr) and _is_read(node))
        peeked = ((node, self.peek(node)) for node in parts)
        return [(node, value) for node, value in peeked if value is not UNKNOWN]

    def peek(self, node: ast.AST) -> Any:
        return peek(node, self.scope)

    def _span(self) -> Span | int:
        """Return where the instruction's source is. Python 3.10 knows only its line."""
        positions: Any = getattr(self.frame.f_code, "co_positions", tuple)()
        place: Any = next(islice(positions, max(self.offset, 0) // 2, None), (None,))
        if None in place:
            return self.line
        first, last, start, end = place
        return (first, start), (last, end)


def failed_frames(traceback: TracebackType | None) -> list[FailedFrame]:
    """Return the frames of a traceback, innermost first."""
    frames = []
    while traceback is not None:
        frames.append(FailedFrame(traceback.tb_frame, traceback.tb_lineno, traceback.tb_lasti))
        traceback = traceback.tb_next
    return frames[::-1]


def _path_to(node: ast.AST, place: Span | int) -> list[ast.AST]:
    """Return the nodes that contain the place, outermost first. For a line, only statements."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.expr):
            if inside := _path_to(child, place):
                return inside
        elif _contains(child, place):
            return [child, *_path_to(child, place)]
    return []


def _contains(node: ast.stmt | ast.expr, place: Span | int) -> bool:
    first = next(iter(getattr(node, "decorator_list", ())), node)
    start, end = (first.lineno, first.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    if isinstance(place, int):
        return isinstance(node, ast.stmt) and start[0] <= place <= end[0]
    return start <= place[0] and place[1] <= end


def _failing_parts(path: list[ast.AST]) -> Iterator[ast.AST]:
    statements = [node for node in path if isinstance(node, ast.stmt)]
    if not statements:
        return
    last = statements[-1]
    if path[-1] is last or isinstance(last, ast.Assert) or not _is_read(path[-1]):
        inside = ast.iter_child_nodes(last)
        yield from (node for node in inside if isinstance(node, ast.expr | ast.withitem))
    else:
        yield path[-1]
    if isinstance(last, ast.Raise):  # its reason is in the test that led to it
        yield from (node.test for node in statements[-2:] if isinstance(node, ast.If))
    # Since Python 3.12, a comprehension's variable is gone when its exception is seen.
    yield from (loop.iter for node in path for loop in getattr(node, "generators", ()))


def _is_read(node: ast.AST) -> bool:
    return not isinstance(getattr(node, "ctx", None), ast.Store)
