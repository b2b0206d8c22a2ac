"""Loads of weights that came before `sanitize` or the callback began to watch.

A lenient load in one of the running functions is found in its source, and is judged from the values
that its variables still have. Of any other load, the last line says that it was not seen.
"""

import ast
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.engine.loads import Load
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.checkpoints import shapes_in, summarize
from detsan.sanitizer.recording.peeking import Scope, as_text, peek, reduced, syntax_of
from detsan.sanitizer.recording.weights import weights_of
from detsan.sanitizer.runtime.signals import suppress_own

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAX_WRITES = 16  # to a weight that is only initialized, loaded and broadcast


class EarlierLoadCheck(Check):
    """Gives the other checks the earlier loads that can be found, and names what cannot."""

    covers = "loads of weights before watching began"

    def init_state(self) -> None:
        self._built: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # while we watched

    def take_over(self, earlier: "EarlierLoadCheck") -> None:
        self._built = earlier._built

    def start(self) -> None:
        handle = register_module_parameter_registration_hook(self._note_built)
        self.engine.patches.callback(handle.remove)
        if self.engine.origins.loads:  # an earlier session has seen them happen
            return
        for frame in filter(stacks.is_users, stacks.live_frames()):
            for load in _loads_in(frame):
                # The script may have filled in what the load left out, so that need not be random.
                self.engine.origins.note_training([load.module])
                self.engine.emit("on_load", load)

    def on_forward(self, forward: Forward) -> None:
        if not forward.call.is_to_model:
            return
        self.pause_hooks()
        layers = [m for m in forward.module.modules() if list(nn.Module.parameters(m, False))]
        if any(not (layer in self._built or self.engine.origins.knows(layer)) for layer in layers):
            self.engine.reporter.cannot_see(
                f"loads of weights into {type(forward.module).__name__} before watching began"
            )

    def _note_built(self, module: nn.Module, name: str, parameter: Any) -> None:
        with suppress_own(TypeError):  # a dataclass may have no hash
            self._built.add(module)


def _loads_in(frame: FrameType) -> Iterator[Load]:
    """Yield the lenient loads that this frame has run, and whose weights did not arrive."""
    code = frame.f_code
    if "load_state_dict" not in code.co_names:
        return
    scope = frame.f_globals | stacks.variables_of(frame)
    statements = _run_before(syntax_of(code.co_filename).body, frame.f_lineno, scope)
    for number, statement in enumerate(statements):
        match getattr(statement, "value", None):
            case ast.Call(ast.Attribute(owner, "load_state_dict"), [state, *_]) as call if (
                _is_lenient(call) and not _parts_of(call) & _assigned_in(statements[number + 1 :])
            ):
                offsets = (start for start, _, line in code.co_lines() if line == call.lineno)
                stack = [(code, next(offsets, 0)), *stacks.of_frame(frame.f_back)]
                if load := _as_load(peek(owner, scope), _state_of(state, scope), stack):
                    yield load


def _run_before(body: list[ast.stmt], line: int, scope: Scope) -> list[ast.stmt]:
    """Return the statements that must have run before this line, in its own function."""
    found: list[ast.stmt] = []
    for node in body:
        if node.lineno > line:
            break
        if (node.end_lineno or 0) < line:
            found += [node, *_run_before(_branch_taken(node, scope), line, scope)]
            continue
        blocks = (getattr(node, name, []) for name in ("finalbody", "orelse", "body"))
        block = next((each for each in blocks if each and each[0].lineno <= line), [])
        is_own_scope = any(
            isinstance(each, _FUNCTIONS) and each.lineno <= line <= (each.end_lineno or 0)
            for each in ast.walk(node)
        )
        if isinstance(node, ast.For | ast.While):
            found.append(node)  # its earlier rounds
        return [*([] if is_own_scope else found), *_run_before(block, line, scope)]
    return found


def _branch_taken(node: ast.stmt, scope: Scope) -> list[ast.stmt]:
    """Return the statements inside a finished statement, if they are known to have run."""
    if isinstance(node, ast.With):
        return node.body
    if not isinstance(node, ast.If):
        return []
    match node.test:
        case ast.Compare(left, [ast.IsNot()], [ast.Constant(None)]):
            value = peek(left, scope)
        case test:
            value = peek(test, scope)
    return node.body if value is True or as_text(value) else []


def _is_lenient(call: ast.Call) -> bool:
    """Whether it has strict=False. Any other load would have raised."""
    given = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "strict")]
    return any(isinstance(each, ast.Constant) and each.value is False for each in given)


def _parts_of(node: ast.AST, context: type = ast.Load) -> set[str]:
    """Return the variables, attributes and items that it reads, or else those that it sets."""
    parts = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), context))
    return set(map(ast.unparse, parts))


def _assigned_in(statements: list[ast.stmt]) -> set[str]:
    """Return what may hold another object since. `model.to(device)` is the same."""
    names: set[str] = set()
    for statement in statements:
        match statement:
            case ast.Assign([target], ast.Call(ast.Attribute(owner))):
                if ast.unparse(target) == ast.unparse(owner):
                    continue
        names |= _parts_of(statement, ast.Store)
    return names


def _state_of(node: ast.expr, scope: Scope) -> Any:
    """Return the value that was loaded. A file is mapped again, with no pickle executed."""
    match node:
        case ast.Call(ast.Attribute(owner, "load"), [file, *_]) if peek(owner, scope) is torch:
            with suppress_own(Exception):
                return torch.load(
                    as_text(peek(file, scope)) or "", "cpu", weights_only=True, mmap=True
                )
        case ast.Subscript(ast.Call() as call, ast.Constant(key)):
            content = reduced(_state_of(call, scope))
            return content.get(key) if type(content) is dict else None
    return peek(node, scope)


def _as_load(module: Any, state: Any, stack: stacks.Stack) -> Load | None:
    if not (issubclass(type(module), nn.Module) and type(state := reduced(state)) is dict):
        return None
    weights, given, tables = dict(weights_of(module)), shapes_in(state), summarize(state).tables
    untouched = {w: tensor for w, tensor in weights.items() if given.get(w.key) != w.shape}
    # A hook may have renamed the keys, a later load has done it right, or a part was wrapped since.
    has_arrived = any(table.probe and table.probe.is_in(weights.values()) for table in tables)
    if has_arrived or not (tables and untouched) or any(map(_is_trained, weights.values())):
        return None
    return Load(module, list(weights), untouched, given, tables, not given, stack=stack)


def _is_trained(weight: torch.Tensor) -> bool:
    """Whether its values no longer show what was loaded."""
    has_gradient = weight.is_leaf and weight.grad is not None
    return has_gradient or internals.version_of(weight) > _MAX_WRITES
