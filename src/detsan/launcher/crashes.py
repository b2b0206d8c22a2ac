"""A finding for a process that died of a fatal signal, from what faulthandler wrote."""

import re

from detsan.findings import Finding, Location
from detsan.launcher.journal import Entry, ProcessRecord
from detsan.launcher.ownership import choose_location

_CAUSE = re.compile(r"Fatal Python error: (.+)")
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)


def crash_entry(process: ProcessRecord) -> Entry | None:
    cause = _CAUSE.search(process.crash)
    if not cause:
        return None
    # A native thread has no Python frames; the main thread, which is listed last, stands in.
    threads = process.crash.split("\n\n")
    crashed = [text for text in threads if text.startswith("Current thread")]
    frames = next(filter(None, map(_FRAME.findall, [*crashed, *reversed(threads)])), [])
    stack = tuple(Location(file, int(line), name) for file, line, name in reversed(frames))
    location, origin = choose_location(stack)
    progress = process.progress
    finding = Finding(
        "uncaught-exception",
        f"the process crashed in native code: {cause[1].lower()}",
        why="No check came before it, so this gives the line, the step and the batch.",
        help="Look at that batch's samples, and at any compiled extension that the line calls.",
        location=location,
        origin=origin,
        stack=stack,
        notes=(f"Its batch held indices {progress['batch']}.",) if progress.get("batch") else (),
        evidence={"batch": progress.get("batch")},
        **{key: progress.get(key) for key in ("phase", "epoch", "step", "rank")},
    )
    return Entry(f"crash {location}", finding, process.crash_time)
