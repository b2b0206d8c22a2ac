"""Why a checkpoint's keys did not fit a model, and the change that makes them fit."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from detsan.sanitizer.checks.learning.checkpoints import Shapes

_MAX_PREFIX_PARTS = 3


@dataclass(frozen=True)
class Renaming:
    old: str  # the prefix in the checkpoint
    new: str  # the prefix in the model
    matches: int

    @property
    def action(self) -> str:
        if self.old and self.new:
            return f'Replace the prefix "{self.old}" with "{self.new}"'
        return f'Strip the prefix "{self.old}"' if self.old else f'Add the prefix "{self.new}"'

    @property
    def help(self) -> str:
        key = f'k.removeprefix("{self.old}")' if self.old else "k"
        key = f'"{self.new}" + {key}' if self.new else key
        return f"{self.action} before loading: {{{key}: v for k, v in state.items()}}."


def best_renaming(saved: Shapes, wanted: Shapes) -> Renaming | None:
    """The change of prefix under which most saved weights have a wanted name and shape."""
    prefixes = defaultdict(list)
    for key, shape in wanted.items():
        for prefix, rest in _splits(key):
            prefixes[rest, shape].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for key, shape in saved.items():
        for old, rest in _splits(key):
            votes.update((old, new) for new in prefixes.get((rest, shape), ()) if new != old)
    if not votes:
        return None
    old, new = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))))
    return Renaming(old, new, votes[old, new])


def reshaped_keys(saved: Shapes, wanted: Shapes) -> list[str]:
    return [key for key, shape in wanted.items() if saved.get(key, shape) != shape]


def _splits(key: str) -> list[tuple[str, str]]:
    """Each way to cut the key into a prefix and the rest."""
    parts = key.split(".")
    cuts = range(min(len(parts), _MAX_PREFIX_PARTS + 1))
    return [("".join(f"{part}." for part in parts[:n]), ".".join(parts[n:])) for n in cuts]
