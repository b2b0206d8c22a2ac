"""Naming the parameters that DDP waits for, and telling whether every rank leaves them out.

DDP raises only on the ranks that miss a gradient. A rank that has them all waits in all_reduce.
"""

import json
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel

from detsan.crashlogs.signatures.processes import NO_GRADIENT, UNEQUAL_USE, unused_parameters_in
from detsan.files import write_atomically
from detsan.findings import Finding
from detsan.findings.wording import listed
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.checks.ranks.state import read_states
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Failure
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks

_WAIT_FOR_PEERS_S = 10.0  # a waiting rank says so after about four seconds
_NAMES_SHOWN = 6
_FROZEN_LATE = (
    "Call requires_grad_(False) before you wrap the model in DistributedDataParallel, or wrap it "
    "again afterwards."
)


class UnusedParameterCheck(Check):
    """Replaces DDP's error about an unfinished reduction with its cause."""

    def start(self) -> None:
        self._unused: list[str] = []
        self._frozen: set[str] = set()
        # DDP numbers the parameters that were trainable when it was built.
        self._names = weakref.WeakKeyDictionary[DistributedDataParallel, list[str]]()
        self._started = time.time()

    def on_wrap(self, wrapper: DistributedDataParallel) -> None:
        self._names[wrapper] = list(internals.reduced_parameters(wrapper))

    def on_failure(self, failure: Failure) -> None:
        self._unused = []
        if failure.error and (ddp := _waiting_wrapper(failure.error)) is not None:
            names = self._names.get(ddp) or list(internals.reduced_parameters(ddp))
            self._unused = _unused_in(failure.error, ddp, names)
            self._frozen = {
                n for n, each in ddp.module.named_parameters() if not each.requires_grad
            }

    def find_cause(self, symptom: PendingFinding) -> PendingFinding | None:
        unused, self._unused = self._unused, []
        if not unused:
            return None
        return replace(symptom, finding=self._compare(unused), attribute=Attribution)

    def _compare(self, here: list[str]) -> Finding:
        timeline, names = self.engine.state.timeline, listed(here, _NAMES_SHOWN)
        peers = self._ask_peers(here)
        shared = [name for name in here if all(name in unused for unused in peers.values())]
        is_known = not shared or len(peers) == internals.world_size() - 1
        # With no answer, parameters that had gradients in earlier steps depend on the batch.
        is_everywhere = bool(shared) and (is_known or timeline.steps <= 1)
        if is_everywhere and (frozen := [name for name in shared if name in self._frozen]):
            finding = Finding(
                "parameter-unused",
                f"DDP waits for a gradient of {listed(frozen, _NAMES_SHOWN)}, which the script "
                "froze after it wrapped the model",
                help=_FROZEN_LATE,
                evidence={"parameters": shared},
            )
        elif is_everywhere:
            finding = Finding(
                "parameter-unused",
                f"no rank's loss uses {listed(shared, _NAMES_SHOWN)}, so DDP waits for a gradient",
                evidence={"parameters": shared},
            )
        else:
            finding = Finding(
                "rank-divergence",
                f"rank {timeline.rank()} got no gradient for {names}, but another rank did",
                help=UNEQUAL_USE.help,
                evidence={"parameters": here},
            )
        return finding if is_known else replace(finding, certainty="likely")

    def _ask_peers(self, here: list[str]) -> dict[int, list[str]]:
        """The unused parameters of each other rank that answers in time."""
        if self.engine.journal is None or not self.engine.is_launched:
            return {}
        folder = self.engine.journal.folder.live / "ranks" / internals.job_name()
        rank, world = self.engine.state.timeline.rank(), internals.world_size()
        with suppress(OSError):
            write_atomically(folder / f"{rank}.unused", json.dumps(here))
        deadline = time.monotonic() + _WAIT_FOR_PEERS_S
        while True:
            peers = self._answers(folder, world)
            peers.pop(rank or 0, None)
            if len(peers) == world - 1 or [] in peers.values() or time.monotonic() > deadline:
                return peers
            time.sleep(0.1)

    def _answers(self, folder: Path, world: int) -> dict[int, list[str]]:
        answers: dict[int, list[str]] = {
            state.rank: []
            for state in read_states(folder, world, self._started)
            if state.waiting_in and state.backward_passes < self.engine.state.timeline.steps
        }
        for rank in range(world):
            with suppress(OSError, ValueError):
                answers[rank] = json.loads((folder / f"{rank}.unused").read_text())
        return answers


def _waiting_wrapper(error: BaseException) -> DistributedDataParallel | None:
    """The DDP that has raised this error for want of a gradient, if one has."""
    text = str(error)
    if "parameters that were not used in producing" not in text and NO_GRADIENT not in text:
        return None
    owners = (frame.f_locals.get("self") for frame in stacks.frames_of(error.__traceback__))
    return next((owner for owner in owners if isinstance(owner, DistributedDataParallel)), None)


def _unused_in(error: BaseException, ddp: DistributedDataParallel, names: list[str]) -> list[str]:
    """The names of the parameters in DDP's error, which gives indices unless it is debugged."""
    found = unused_parameters_in(str(error))
    # Lightning replaces the message with one that has no list.
    found = found or unused_parameters_in(internals.unfinished_reduction(ddp))
    if found is None:
        return []
    by_index = dict(enumerate(names))
    return [by_index.get(int(e), f"parameter {e}") if e.isdigit() else e for e in found[1]]
