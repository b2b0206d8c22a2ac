"""Reading the value of an expression of the script, without running any of its code.

`peek` reads variables, stored attributes and the items of built-in containers. It calls no
property, no `__getitem__` and no function of the script. A subclass may override anything, even
`__class__`. So types are tested with `type`, and each value is reduced to its built-in base.
"""

import ast
import inspect
import linecache
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.recording.variables import attributes
from detsan.sanitizer.runtime.signals import suppress_own

UNKNOWN: Any = object()

Scope = Mapping[str, Any]

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"int": int, "str": str, "len": len}
_TEXT_METHODS = ("lower", "upper", "strip", "rstrip", "replace", "split")
_SAME_VALUES = ("cpu", "numpy", "detach")
_SCALARS = (int, float, str, type(None))


def reduced(value: Any) -> Any:
    """Return the value as a built-in type, a plain tensor or a plain array, if it is one."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return Tensor.as_subclass(value, Tensor).detach()
    if issubclass(kind, np.ndarray):
        return np.ndarray.view(value, np.ndarray)
    if issubclass(kind, np.generic) and kind.__module__ == "numpy":
        return value.item()
    if kind in (dict, list, tuple):
        return value
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, list):
        return list.copy(value)
    return tuple(tuple.__iter__(value)) if issubclass(kind, tuple) else value


def as_text(value: Any) -> str | None:
    """Return a string, or the text of one of pathlib's own paths."""
    kind = type(value)
    is_path = issubclass(kind, PurePath) and kind.__module__.startswith("pathlib")
    return str(value) if kind is str or is_path else None


def as_integer(value: Any) -> int | None:
    """Return an int, or the one value of an integer tensor or array."""
    if is_readable(value := reduced(value)) and value.ndim <= 1 and 0 not in value.shape:
        values = value.reshape(-1)
        value = values[0].item() if len(values) == 1 else None
    return value if type(value) is int else None


def is_readable(value: Any) -> bool:
    """Whether a reduced value is a tensor or an array of numbers that can be read."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    if type(value) is not Tensor or value.is_nested or value.is_quantized or value.is_complex():
        return False
    return value.layout is torch.strided and internals.has_values(value)


def syntax_of(file: str) -> ast.Module:
    """Return the tree of a source file. It is empty if there is no source."""
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    with suppress_own(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has already warned of a bad escape
        return ast.parse(source)
    return ast.Module([], [])


def peek(node: ast.AST, scope: Scope) -> Any:
    """Return an expression's reduced value, or UNKNOWN if only running code could give it."""
    with suppress_own(Exception):
        return _value(node, scope)
    return UNKNOWN


def _value(node: ast.AST, scope: Scope) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return reduced(scope[name])
        case ast.Attribute(owner, name):
            return reduced(_attribute(_value(owner, scope), name))
        case ast.Subscript(container, key):
            return reduced(_item(_value(container, scope), _index(key, scope)))
        case ast.UnaryOp(ast.USub(), operand):
            return -_scalar(_value(operand, scope))
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](*(_scalar(_value(n, scope)) for n in (left, right)))
        case ast.JoinedStr(parts):
            return "".join(_value(part, scope) for part in parts)
        case ast.FormattedValue(value, -1, spec):
            return format(_scalar(_value(value, scope)), _value(spec, scope) if spec else "")
        case ast.Call(function, arguments, []):
            return _result(function, [_value(each, scope) for each in arguments], scope)
    raise LookupError


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is Element and name in ("text", "attrib"):
        return getattr(owner, name)
    stored = attributes(owner)
    for fields in (stored, stored.get("_buffers"), stored.get("_parameters")):
        if type(fields := reduced(fields)) is dict and name in fields:
            return fields[name]
    value = inspect.getattr_static(owner, name)
    if hasattr(type(value), "__get__"):
        raise LookupError
    return value


def _scalar(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if (found := as_text(value) or as_integer(value)) is not None:
        return found
    if is_readable(value) and not value.ndim:
        return value.item()
    raise LookupError


def _index(node: ast.AST, scope: Scope) -> Any:
    """Return an index of numbers and slices. Indexing with a tensor would launch a kernel."""
    if isinstance(node, ast.Tuple):
        return tuple(_index(item, scope) for item in node.elts)
    if isinstance(node, ast.Slice):
        return slice(*(end and _index(end, scope) for end in (node.lower, node.upper, node.step)))
    value = _value(node, scope)
    return value if value is Ellipsis else _scalar(value)


def _item(container: Any, key: Any) -> Any:
    if type(container) in (dict, list, tuple, str) or is_readable(container):
        return container[key]
    raise LookupError


def _result(function: ast.AST, arguments: list[Any], scope: Scope) -> Any:
    """Return the result of the few harmless calls that often stand in an index or a path."""
    match function, arguments:
        case ast.Name(name), [value] if name in _CONVERSIONS and name not in scope:
            is_sized = name == "len" and (type(value) in (dict, list, tuple) or is_readable(value))
            return _CONVERSIONS[name](value if is_sized else _scalar(value))
        case ast.Attribute(owner, name), _:
            return _method_result(_value(owner, scope), name, arguments)
    raise LookupError


def _method_result(owner: Any, name: str, arguments: list[Any]) -> Any:
    if is_readable(owner) and name in _SAME_VALUES:
        return owner
    if name == "item" and not arguments:
        return _scalar(owner)
    is_known = (
        (owner is os.path and name == "join")
        or (type(owner) is str and name in _TEXT_METHODS)
        or (type(owner) is dict and name == "get")
        or (type(owner) is Element and name in ("find", "findall", "get"))
    )
    if not is_known:
        raise LookupError
    return reduced(getattr(owner, name)(*map(_scalar, arguments)))
