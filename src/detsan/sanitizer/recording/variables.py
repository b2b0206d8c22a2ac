"""The variables of the running script, and how its code uses them, whatever they are called."""

import dis
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.ownership import owner_of

_VARIABLE_KINDS = ("_FAST", "_NAME", "_GLOBAL", "_DEREF")
_STORED_WITHIN = 4  # instructions, as in `for self.step, batch in enumerate(loader)`


def scopes() -> Iterator[dict[str, Any]]:
    """The variables of each frame of the script and its libraries, innermost first.

    The attributes of those variables are included, under names such as `self.epoch`.
    """
    return map(_scope_of, filter(stacks.is_foreign, stacks.live_frames()))


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes and submodules. This runs none of its code."""
    if issubclass(type(value), ModuleType | FunctionType | type | Tensor):
        return {}
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    submodules = found.get("_modules")
    return found | submodules if isinstance(submodules, dict) else found


def loop_counters(since: stacks.Stack) -> Iterator[tuple[str, int]]:
    """The integers with which the running loops count, innermost frame first.

    A counter is the target of a `for`, or gets `+= 1`. Loops that were already running at the
    stack `since` are left out.
    """
    for frame in filter(stacks.is_foreign, stacks.live_frames()):
        earlier = [offset for code, offset in since if code is frame.f_code]
        if counted := set(_counted_names(frame, earlier)):
            for name, value in _scope_of(frame).items():
                if type(value) is int and name.rpartition(".")[2] in counted:
                    yield name, value


def is_result_unused(stack: stacks.Stack) -> bool:
    """Whether this call's result is dropped, or put in a variable that is never read."""
    for code, offset in stack:
        owner = owner_of(code.co_filename)
        if owner == "sanitizer":
            continue
        after = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
        if after and after.opname == "POP_TOP":
            return True
        if after and after.opname.startswith("STORE") and _is_on_variable(after):
            return _names(after)[0] not in set(_read_names(code))
        if owner != "runtime":  # torch's own frames only pass the result on
            break
    return False


def _scope_of(frame: FrameType) -> dict[str, Any]:
    variables = stacks.variables_of(frame)
    scope = {str(name): value for name, value in variables.items()}
    for name, value in variables.items():
        scope |= {f"{name}.{key}": item for key, item in attributes(value).items()}
    return scope


def _counted_names(frame: FrameType, earlier: list[int]) -> Iterator[str]:
    """The counters of the loops that enclose the frame's position, and none of these offsets."""
    instructions = list(dis.get_instructions(frame.f_code))
    jumps = (each for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    loops = [range(jump.argval, jump.offset) for jump in jumps]  # empty unless it jumps back
    loops = [loop for loop in loops if frame.f_lasti in loop]
    old = [loop for loop in loops if any(offset in loop for offset in earlier)]
    for n, each in enumerate(instructions):
        if each.opname == "FOR_ITER":
            body = range(each.offset, each.argval)
            counts = frame.f_lasti in body and not any(offset in body for offset in earlier)
        else:
            is_addition = each.opname == "INPLACE_ADD" or each.argrepr == "+="
            adds_one = is_addition and instructions[n - 1].argval == 1
            counts = adds_one and any(each.offset in loop for loop in loops if loop not in old)
        if counts:
            following = instructions[n + 1 : n + 1 + _STORED_WITHIN]
            stores = [store for store in following if store.opname.startswith("STORE")]
            yield from (_names(store)[0] for store in stores[:1])


def _read_names(code: CodeType) -> Iterator[str]:
    """The variables that this code, or a function inside it, reads."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _read_names(each.argval)
        elif "LOAD" in each.opname and _is_on_variable(each):
            yield from _names(each)[each.opname.startswith("STORE") :]


def _is_on_variable(instruction: dis.Instruction) -> bool:
    return any(kind in instruction.opname for kind in _VARIABLE_KINDS)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """The names that it uses. Since Python 3.13, one instruction may store or load two."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (str(names),)
