"""Inspecting the top of the autograd graph, where scalar terms are combined into the loss."""

import math
from collections import deque
from collections.abc import Callable, Collection

from detsan.sanitizer import internals
from detsan.sanitizer.internals import Node

MAX_TERMS = 64
_MAX_DEPTH = 200
_MAX_REDUCTION_DEPTH = 8  # operators between a term and the values that it reduces
_SUMS = ("AddB", "SumB", "MeanB", "Stack", "Cat", "ToCopy", "View", "Unsqueeze", "Squeeze")
_FORMULAS = ("LogB", "Rsub", "Neg", "Pow", "Sqrt", "Abs", "Exp", "Atan")


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def top_of(root: Node | None) -> dict[Node, bool]:
    """The nodes near the root, and whether each made a scalar or a short vector of scalars."""
    seen: dict[Node, bool] = {}
    if root:
        _holds_terms(root, seen, 0)
    return seen


def _holds_terms(node: Node, seen: dict[Node, bool], depth: int) -> bool:
    if node not in seen:
        shape = internals.shape_of(node)
        seen[node] = False
        is_short = shape is not None and len(shape) <= 1 and math.prod(shape) <= MAX_TERMS
        if is_short and depth < _MAX_DEPTH:
            below = [_holds_terms(child, seen, depth + 1) for child in children(node)]
            seen[node] = not shape or (bool(below) and all(below))
    return seen[node]


def find_all(
    root: Node | None, numbers: Collection[int], follow: Callable[[Node], list[Node]] = children
) -> dict[int, Node]:
    """Those of these nodes that `root` leads to, by number. The nearest are looked at first.

    A node that is older than all the missing ones cannot lead to them, and is skipped.
    """
    missing, found = set(numbers), {}
    waiting, seen = deque([root] if root else []), set()
    while waiting and missing:
        node = waiting.popleft()
        if (number := internals.node_number(node)) in missing:
            missing.remove(number)
            found[number] = node
        if missing and node not in seen and number > min(missing):
            seen.add(node)
            waiting += follow(node)
    return found


def addends(node: Node) -> list[Node]:
    """The children that may be loss terms, as opposed to parts of a term's own formula."""
    name, below = node.name(), children(node)
    if name.startswith("Div"):
        return list(filter(None, [node.next_functions[0][0]]))
    is_product = name.startswith("MulB") and sum(map(comes_from_tensors, below)) > 1
    return [] if is_product or name.startswith(_FORMULAS) else below


def comes_from_tensors(node: Node) -> bool:
    """Whether the node's value is computed from non-scalar tensors, unlike a learned scalar."""
    below = [node]
    while below and not internals.shape_of(below[0]):
        below = children(below[0])
    return bool(below)


def is_weighted_sum(node: Node | None, terms: Collection[Node]) -> bool:
    """Whether the node is a sum of these terms with constant weights, plus constants."""
    if node is None or node in terms:
        return True
    name, below = node.name(), children(node)
    scales = name.startswith(("MulB", "DivB")) and len(below) == 1 and addends(node)
    if name.endswith("AccumulateGrad"):  # as in torch.tensor(0.0, requires_grad=True)
        return math.prod(internals.shape_of(node) or ()) <= MAX_TERMS
    return bool(scales or name.startswith(_SUMS)) and all(is_weighted_sum(n, terms) for n in below)


def comes_from_nothing(node: Node) -> bool:
    """Whether an empty tensor is a few operators below, as for an image with no objects."""
    level = {node}
    for _ in range(_MAX_REDUCTION_DEPTH):
        level = {child for each in level for child in children(each)}
        if any(0 in (internals.shape_of(each) or ()) for each in level):
            return True
    return False
