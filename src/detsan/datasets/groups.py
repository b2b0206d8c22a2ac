"""Array operations on groups of rows, without a Python loop."""

import numpy as np

from detsan.detection.arrays import Integers


def positions_within(counts: Integers) -> Integers:
    """Return 0, 1, 2, ... within each of several consecutive groups."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))


def sums_within(values: Integers, counts: Integers) -> Integers:
    """Return cumulative sums that restart in each group. No group may be empty."""
    sums, firsts = values.cumsum(), counts.cumsum() - counts
    return np.asarray(sums - np.repeat(sums[firsts] - values[firsts], counts))


def connected(count: int, left: Integers, right: Integers) -> Integers:
    """Give each of `count` rows the lowest row that the pairs (left, right) connect it to.

    This is union-find on all pairs at once. Each round at least halves the number of trees.
    """
    root = np.arange(count)
    while (root[left] != root[right]).any():
        one, other = root[left], root[right]
        np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
        while (root != root[root]).any():
            root = root[root]
    return root
