"""Finding known library bugs for interpreters that are too old to run the sanitizer."""

import json
from contextlib import suppress
from functools import cache

from detsan.findings import Finding, Policy
from detsan.sanitizer.runtime.journal import Entry, ProcessRecord
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.runtime.versions import bugs_installed


def read_old_pythons(folder: SharedFolder, policy: Policy) -> list[ProcessRecord]:
    """One record per old interpreter, from the file that `inject/sitecustomize.py` wrote for it."""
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
