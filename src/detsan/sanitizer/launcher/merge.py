"""Merges the journals of many processes into one report."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from detsan.findings import Finding, Policy, merge_repeat
from detsan.sanitizer.launcher.crashes import as_handled, crash_entry, is_handled
from detsan.sanitizer.runtime.journal import FAILED_REHEARSAL, Entry, ProcessRecord
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.runtime.versions import bugs_installed


def merge_entries(processes: list[ProcessRecord], status: int | None = None) -> list[Entry]:
    """Return all entries in time order, with repeats merged. `status` is None during the run.

    Secondary errors are dropped if their cause is known. Otherwise only the first one is kept.
    """
    secondary = [e.finding for p in processes for e in p.entries.values() if e.is_secondary]
    found = [
        (entry, process)
        for process in processes
        for entry in filter(
            None, [*process.entries.values(), crash_entry(process, secondary, status)]
        )
    ]
    entries = [as_handled(e, p) if is_handled(p, status) else e for e, p in found]
    if status and secondary and not _has_cause(entries):  # the parent noticed the failure late
        entries = [entry for entry, _ in found]
    entries.sort(key=lambda entry: entry.time)
    if _has_cause(entries):
        entries = [entry for entry in entries if not entry.is_secondary]
    else:
        later = [entry for entry in entries if entry.is_secondary][1:]
        entries = [entry for entry in entries if entry not in later]
    merged: dict[str, Entry] = {}
    for entry in entries:
        if first := merged.get(entry.key):
            entry = replace(first, finding=merge_repeat(first.finding, entry.finding))
        merged[entry.key] = entry
    return list(merged.values())


def _has_cause(entries: list[Entry]) -> bool:
    return any(
        entry.key == FAILED_REHEARSAL
        or (entry.finding.severity == "error" and not entry.is_secondary)
        for entry in entries
    )


def summarize(processes: list[ProcessRecord], rehearsal: bool) -> dict[str, Any]:
    blind_spots = [spot for process in processes for spot in process.blind_spots]
    watched = [process for process in processes if process.is_watched]
    if watched and not any(process.progress for process in watched):
        blind_spots.append("no process imported torch")
    totals = {
        key: sum(process.progress.get(key, 0) for process in processes)
        for key in ("steps", "batches", "samples", "validated", "optimizer_steps")
    }
    if not totals.pop("optimizer_steps") and rehearsal:
        blind_spots.append("the rehearsal saw no optimizer step")
    if not totals.pop("validated") and rehearsal:
        blind_spots.append("the rehearsal reached no validation")
    assumed = [text for process in processes for text in process.assumptions.values()]
    return {
        "processes": len(watched),
        **totals,
        "assumed": list(dict.fromkeys(assumed)),
        "not_seen": list(dict.fromkeys(blind_spots)),
    }


def read_old_pythons(folder: SharedFolder, policy: Policy) -> list[ProcessRecord]:
    """Return the known library bugs of each interpreter that is too old for the sanitizer.

    `inject/sitecustomize.py` has written its version and its search path.
    """
    processes = []
    for path in sorted(folder.live.glob("*.old")):
        with suppress(OSError, ValueError):  # it may be half written
            version, search_path = json.loads(path.read_bytes())
            time = path.stat().st_mtime
            bugs = policy.apply(_bugs(tuple(search_path)))
            entries = {bug.message: Entry(bug.message, bug, time) for bug in bugs}
            unseen = f"anything inside Python {version}, because the checks need 3.10"
            processes.append(ProcessRecord(entries, [unseen], is_watched=False))
    return processes


@cache
def _bugs(search_path: tuple[str, ...]) -> list[Finding]:
    return list(bugs_installed(list(search_path)))
