"""Naming the parameters that DDP waits for, and telling whether every rank leaves them out.

DDP raises only on the ranks that miss a gradient. A rank that has them all waits in all_reduce.
"""

import json
import time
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


class UnusedParameterCheck(Check):
    """Replaces DDP's error about an unfinished reduction with its cause."""

    def start(self) -> None:
        self._unused: list[str] = []
        self._started = time.time()

    def on_failure(self, failure: Failure) -> None:
        self._unused = _unused_in(failure.error) if failure.error else []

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
        if shared and (is_known or timeline.steps <= 1):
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
        if self.engine.journal is None:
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


def _unused_in(error: BaseException) -> list[str]:
    """The names of the parameters in DDP's error, which gives indices unless it is debugged."""
    text = str(error)
    if "parameters that were not used in producing" not in text and NO_GRADIENT not in text:
        return []
    owners = (frame.f_locals.get("self") for frame in stacks.frames_of(error.__traceback__))
    ddp = next((owner for owner in owners if isinstance(owner, DistributedDataParallel)), None)
    if ddp is None:
        return []
    # Lightning replaces the message with one that has no list.
    found = unused_parameters_in(text) or unused_parameters_in(internals.unfinished_reduction(ddp))
    if found is None:
        return []
    names = dict(enumerate(internals.reduced_parameters(ddp)))
    return [names.get(int(e), f"parameter {e}") if e.isdigit() else e for e in found[1]]
