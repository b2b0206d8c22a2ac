"""The state that each rank publishes, and the comparison of two ranks' states."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

from detsan.findings import Location, counted

_SAME_SIZE_EVERYWHERE = ("all_reduce", "allreduce", "broadcast")
_COLLECTIVES_KEPT = 256


@dataclass(frozen=True)
class Collective:
    backend: str
    group: str
    number: int  # its sequence number in its channel, by which ranks match collectives
    name: str
    sizes: list[list[int]]
    finished: bool

    @property
    def channel(self) -> tuple[str, str]:
        """A group with two backends numbers the collectives of each separately."""
        return self.backend, self.group

    def __str__(self) -> str:
        if self.name not in _SAME_SIZE_EVERYWHERE:
            return self.name
        return f"{self.name} of {counted(sum(map(math.prod, self.sizes)), 'value')}"


@dataclass(frozen=True)
class RankState:
    rank: int
    time: float
    collectives: list[Collective]  # the latest ones of each channel, oldest first
    truncated: list[str]  # the backends whose oldest collectives are forgotten
    groups: dict[str, list[int]]  # the ranks of each of its groups
    stack: tuple[Location, ...]
    place: Location | None
    epoch: int | None
    step: int | None
    backward_passes: int
    has_left: bool  # it has ended, or left its groups, with no error of its own

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "RankState":
        parts: dict[str, Any] = {
            "collectives": [Collective(**each) for each in record["collectives"]],
            "stack": tuple(Location(**each) for each in record["stack"]),
            "place": record["place"] and Location(**record["place"]),
        }
        return cls(**record | parts)

    @property
    def waiting_in(self) -> Collective | None:
        return next((each for each in self.collectives if not each.finished), None)

    def settled(self) -> "RankState":
        return replace(self, collectives=[replace(c, finished=True) for c in self.collectives])

    def describe(self) -> str:
        passes = counted(self.backward_passes, "backward pass")
        if self.has_left and self.place is None:
            return f"Rank {self.rank} has ended, after {passes}."
        where = f"at {self.place.nearby()}" if self.place else "outside the script"
        waiting = f", in {self.waiting_in.name}" if self.waiting_in else ""
        return f"Rank {self.rank} is {where}{waiting}, at step {self.step}, after {passes}."


@dataclass(frozen=True)
class Mismatch:
    message: str
    ranks: tuple[RankState, RankState]


def read_states(folder: Path, world: int, since: float) -> list[RankState]:
    """The ranks' published states. An older one is that of a job which has since restarted."""
    states = []
    for rank in range(world):
        with suppress(OSError, ValueError):
            states.append(RankState.from_dict(json.loads((folder / f"{rank}.json").read_text())))
    return [state for state in states if state.time >= since]


def latest(collectives: Sequence[Collective]) -> list[Collective]:
    """The last few of each channel, so that a busy group does not push out a quiet one."""
    last = {each.channel: each.number for each in collectives}
    return [each for each in collectives if each.number > last[each.channel] - _COLLECTIVES_KEPT]


def find_mismatch(states: Sequence[RankState]) -> Mismatch | None:
    """The first difference between two ranks that waiting cannot resolve."""
    for compare in (_different, _ended_early, _deadlocked):
        for one, other in permutations(states, 2):
            if message := next(compare(one, other), None):
                return Mismatch(message, (one, other))
    return None


def _different(one: RankState, other: RankState) -> Iterator[str]:
    theirs = {(each.channel, each.number): each for each in other.collectives}
    for call in one.collectives:
        counterpart = theirs.get((call.channel, call.number))
        if (
            counterpart
            and other.rank in one.groups.get(call.group, ())
            and str(call) != str(counterpart)
        ):
            yield f"rank {one.rank} calls {call} where rank {other.rank} calls {counterpart}"


def _ended_early(one: RankState, other: RankState) -> Iterator[str]:
    if other.has_left:
        for call in _lacking_in(other, one, one.collectives):
            yield f"rank {one.rank} calls {call}, but rank {other.rank} has finished without it"


def _deadlocked(one: RankState, other: RankState) -> Iterator[str]:
    """Deadlocks in which each rank waits in a group that the other has not reached."""
    if one.waiting_in and other.waiting_in and one.waiting_in.channel != other.waiting_in.channel:
        for call in _lacking_in(other, one, [one.waiting_in]):
            for theirs in _lacking_in(one, other, [other.waiting_in]):
                yield (
                    f"rank {one.rank} waits in {call} and rank {other.rank} in {theirs}, "
                    "in different groups and each for the other"
                )


def _lacking_in(
    other: RankState, one: RankState, collectives: list[Collective]
) -> Iterator[Collective]:
    """Those of `collectives` that the other rank takes part in, and is known not to have called."""
    reached = {each.channel: each.number for each in other.collectives}
    for call in collectives:
        is_known = call.channel in reached or call.backend not in other.truncated
        is_member = other.rank in one.groups.get(call.group, ())
        if is_known and is_member and call.number > reached.get(call.channel, 0):
            yield call
