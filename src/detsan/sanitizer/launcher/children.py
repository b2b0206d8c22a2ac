"""Failures of child processes that their parent has handled."""

from dataclasses import replace

from detsan.crashlogs.exceptions import may_be_a_probe
from detsan.sanitizer.runtime.journal import Entry, ProcessRecord

_WENT_ON = "This happened in a child process, and its parent continued."


def is_handled(process: ProcessRecord, status: int | None) -> bool:
    """Whether the script survived the end of this process. `status` is None while it runs."""
    is_rank = process.progress.get("rank") is not None and _has_worked(process)
    if process.parent is None or is_rank:
        return False
    return status == 0 or process.ended_before_training


def as_handled(entry: Entry, process: ProcessRecord) -> Entry:
    """A failure becomes a note, or a warning if the child had begun to load data or to train."""
    finding = entry.finding
    # Other findings name a defect, which is one no matter what the parent does.
    is_failure = may_be_a_probe(finding) or finding.rule == "out-of-memory"
    if not is_failure or finding.severity != "error":
        return entry
    finding = replace(
        finding,
        severity="warning" if _has_worked(process) else "note",
        notes=(*finding.notes, _WENT_ON),
    )
    return replace(entry, key=f"handled {entry.key}", finding=finding)


def _has_worked(process: ProcessRecord) -> bool:
    return bool(process.progress.get("batches") or process.progress.get("steps"))
