"""A finding for a process that a fatal signal killed, built from faulthandler's output."""

import re
from dataclasses import replace
from typing import Any

from detsan.findings import Finding, Location
from detsan.sanitizer.runtime.journal import Entry, ProcessRecord
from detsan.sanitizer.runtime.ownership import choose_location

# On Windows, faulthandler also lists exceptions that are then handled, as those of COM and of
# loading a library are. It gives those by code, like the three fatal ones here.
_CAUSE = re.compile(
    r"(?:Fatal Python error: |Windows fatal exception: (?!code (?!0xc000(?:001d|0374|0409))))(.+)"
)
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)


def crash_entry(
    process: ProcessRecord, secondary: list[Finding], status: int | None = None
) -> Entry | None:
    """The finding for a crashed process, or None if it did not crash.

    `secondary` holds the errors of other processes that lost their connection to this one.
    `status` is the command's, once it has ended.
    """
    cause = next(reversed(list(_CAUSE.finditer(process.crash))), None)
    if not cause or (status == 0 and cause[0].startswith("Windows")):  # it was handled
        return None
    # A native thread has no Python frames; use those of the main thread, which is listed last.
    threads = process.crash[cause.end() :].split("\n\n")
    crashed = [text for text in threads if text.startswith("Current thread")]
    frames = next(filter(None, map(_FRAME.findall, [*crashed, *reversed(threads)])), [])
    stack = tuple(Location(file, int(line), name) for file, line, name in reversed(frames))
    progress = process.progress
    collective = next((f for f in stack if f.file.endswith("distributed_c10d.py")), None)
    if collective and cause[1] == "Aborted" and not any(map(_FRAME.search, crashed)):
        finding = _mismatched_sizes(collective, progress.get("rank"), secondary)
    else:
        finding = _native_crash(cause[1], progress.get("batch"))
    location, origin = choose_location(stack)
    step_info: dict[str, Any] = {
        key: progress.get(key) for key in ("phase", "epoch", "step", "rank")
    }
    finding = replace(finding, location=location, origin=origin, stack=stack, **step_info)
    # A file's time is coarser than the clock, and the crash is the last thing a process does.
    time = max([process.crash_time, *(entry.time for entry in process.entries.values())])
    return Entry(f"crash {location}", finding, time)


def _native_crash(cause: str, batch: list[int] | None) -> Finding:
    return Finding(
        "uncaught-exception",
        f"the process crashed in native code: {cause.lower()}",
        why="No check found a cause, so only the line, the step and the batch are known.",
        help="Check the samples of that batch, and any compiled extension that the line calls.",
        notes=(f"The sampler's indices for its batch were {batch}.",) if batch else (),
        evidence={"batch": batch},
    )


def _mismatched_sizes(collective: Location, rank: int | None, secondary: list[Finding]) -> Finding:
    """The finding for an abort in gloo, which comes before the ranks can compare collectives."""
    return Finding(
        "rank-divergence",
        f"rank {rank} aborted in {collective.function}, as gloo does when tensor sizes differ",
        certainty="likely",
        notes=tuple(
            f"Rank {other.rank} was at {other.location.nearby()}, at step {other.step}."
            for other in secondary
            if other.location and other.rank is not None
        ),
    )
