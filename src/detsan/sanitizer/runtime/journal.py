"""The findings and progress of one process, written at once so that they survive a crash."""

import faulthandler
import json
import os
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detsan.findings import Finding
from detsan.findings.proofs import Proof
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.runtime.signals import suppress_own

HELD = "held"  # the key of an error that its process is still investigating
FAILED_REHEARSAL = "the rehearsal failed, since the script cannot run with a shortened DataLoader"
_PARENT_VARIABLE = "DETSAN_PARENT"
_PROGRESS_BYTES = 4096  # one page, so that a single write replaces it whole
_USUAL_LIMIT = 1024
_RESERVED = 24  # descriptors just below the limit


@dataclass(frozen=True)
class Entry:
    key: str  # findings with one key are repeats of each other
    finding: Finding
    time: float
    is_secondary: bool = False  # probably the result of another process's failure


class Journal:
    """Writes one process's journal. Write errors, such as a full disk, are ignored."""

    def __init__(self, folder: SharedFolder, has_launcher: bool = True) -> None:
        self.folder = folder
        self.has_launcher = has_launcher  # or else the folder is of this process and its forks
        self.stem = folder.live / f"{os.getpid()}-{os.urandom(4).hex()}"
        self.opened_file = Path(f"{self.stem}.opened")
        self.parent = os.environ.get(_PARENT_VARIABLE)  # the name of its parent's journal
        self._has_trained = False
        self._progress: _OpenFile | None = None
        self._crash_file: _CrashFile | None = None

    def begin(self) -> None:
        """Create the journal, so that the launcher counts this process."""
        self._append({"parent": self.parent})

    def adopt_children(self) -> None:
        """Make the processes that this one starts name it as their parent."""
        os.environ[_PARENT_VARIABLE] = self.stem.name

    def record_crashes(self) -> None:
        """Save the stack at a fatal signal, unless the script uses faulthandler itself."""
        if not faulthandler.is_enabled():
            with suppress_own(OSError):
                self._crash_file = _CrashFile(f"{self.stem}.crash")

    def record(self, entry: Entry) -> None:
        """Add an entry, or replace the earlier one with its key."""
        finding = entry.finding.to_dict()
        self._append(
            {
                "key": entry.key,
                "finding": finding,
                "time": entry.time,
                "secondary": entry.is_secondary,
                "parent": self.parent,  # a forked child has not called `begin`
            }
        )

    def withdraw(self, key: str) -> None:
        """Remove the entry with this key."""
        self._append({"key": key, "finding": None})

    def blind_spot(self, text: str) -> None:
        """Record something that could not be checked, for the last line of the run."""
        self._append({"blind_spot": text})

    def assumption(self, text: str, key: str) -> None:
        """Record what a check assumed, for the last line of the run.

        A later call with the same key replaces the text.
        """
        self._append({"assumption": text, "key": key})

    def proof(self, proof: Proof, replaces: bool = False) -> None:
        """Record a result. If it `replaces`, this process's earlier ones of its stage are void."""
        self._append({"proof": vars(proof), "replaces": replaces})

    def raised(self) -> None:
        """Record that an uncaught exception is ending the process."""
        self._append({"raised": True})

    def opened(self, path: str) -> None:
        """Record a file that the script reads. Forked workers share their parent's list."""
        with suppress_own(OSError), open(self.opened_file, "a", encoding="ascii") as file:
            file.write(json.dumps({"path": path}) + "\n")

    def progress(self, state: dict[str, Any]) -> None:
        """Overwrite the last known position. This runs at every batch."""
        data = json.dumps(state).encode().ljust(_PROGRESS_BYTES)
        with suppress_own(OSError):
            if self._progress is None:
                self.begin()
                self._progress = _OpenFile(f"{self.stem}.progress")
            if state.get("steps") and not self._has_trained:
                self._has_trained = True
                self._append({"first_step_time": time.time()})
            if self._crash_file:
                self._crash_file.reopen_if_closed()
            descriptor = self._progress.fileno()
            os.lseek(descriptor, 0, os.SEEK_SET)
            os.write(descriptor, data)

    def _append(self, record: dict[str, Any]) -> None:
        with suppress_own(OSError), open(f"{self.stem}.journal", "a", encoding="ascii") as file:
            file.write(json.dumps(record) + "\n")


@dataclass
class ProcessRecord:
    """The latest state of one process, as read from its journal."""

    entries: dict[str, Entry] = field(default_factory=dict)
    blind_spots: list[str] = field(default_factory=list)
    assumptions: dict[str, str] = field(default_factory=dict)  # by key
    proofs: list[Proof] = field(default_factory=list)
    progress: dict[str, Any] = field(default_factory=dict)
    crash: str = ""  # what faulthandler wrote
    crash_time: float = field(default_factory=time.time)
    has_raised: bool = False
    is_watched: bool = True
    parent_name: str | None = None
    parent: "ProcessRecord | None" = None  # the watched process that started it
    first_step_time: float | None = None

    @property
    def ended_before_training(self) -> bool:
        """Whether its parent began to train after this process had failed."""
        times = [entry.time for entry in self.entries.values()]
        times += [self.crash_time] if self.crash else []
        began = self.parent.first_step_time if self.parent else None
        return began is not None and bool(times) and max(times) < began


def read_journals(folder: SharedFolder) -> list[ProcessRecord]:
    processes = {path.stem: _read_journal(path) for path in sorted(folder.live.glob("*.journal"))}
    for process in processes.values():
        process.parent = processes.get(process.parent_name or "")
    return list(processes.values())


def read_opened(file: Path) -> list[str]:
    """Return the paths that `Journal.opened` has recorded in this file."""
    return [record["path"] for record in _records(file)]


def wait_for_cause(folder: SharedFolder, seconds: float) -> None:
    """Wait for another process to report an error: torchrun kills all ranks when one exits."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        processes = (p for p in read_journals(folder) if not p.ended_before_training)
        entries = (entry for process in processes for entry in process.entries.values())
        if any(
            e.finding.severity == "error" and not e.is_secondary and e.key != HELD for e in entries
        ):
            return
        time.sleep(0.2)


def _read_journal(path: Path) -> ProcessRecord:
    process = ProcessRecord()
    for record in _records(path):
        process.parent_name = record.get("parent", process.parent_name)
        if "first_step_time" in record:
            process.first_step_time = record["first_step_time"]
        elif "blind_spot" in record:
            process.blind_spots.append(record["blind_spot"])
        elif "assumption" in record:
            process.assumptions[record["key"]] = record["assumption"]
        elif "proof" in record:
            proof = Proof(**record["proof"])
            if record["replaces"]:
                process.proofs = [each for each in process.proofs if each.stage != proof.stage]
            process.proofs.append(proof)
        elif "raised" in record:
            process.has_raised = True
        elif record.get("finding"):
            finding = Finding.from_dict(record["finding"])
            process.entries[record["key"]] = Entry(
                record["key"], finding, record["time"], record["secondary"]
            )
        elif "key" in record:
            process.entries.pop(record["key"], None)
    process.progress = next(iter(_records(path.with_suffix(".progress"))), {})
    with suppress_own(OSError):
        process.crash = path.with_suffix(".crash").read_text(errors="replace")
        process.crash_time = path.with_suffix(".crash").stat().st_mtime
    return process


def _records(path: Path) -> list[dict[str, Any]]:
    records = []
    with suppress_own(OSError):
        for line in path.read_bytes().splitlines():
            with suppress_own(ValueError):  # a kill may cut the last line short
                records.append(json.loads(line))
    return records


class _OpenFile:
    """A file that stays open for writing, even in a script that closes every descriptor.

    It never closes its descriptor, because that number may belong to the script by then.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._open()

    def is_open(self) -> bool:
        """Whether the descriptor still refers to this file."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._identity)
        except OSError:
            return False

    def fileno(self) -> int:
        """Return a descriptor. The file is opened again if the script has closed it."""
        if not self.is_open():
            self._open()
        return self._descriptor

    def _open(self) -> None:
        self._descriptor = _move_up(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666))
        self._identity = os.fstat(self._descriptor)


class _CrashFile:
    """Makes faulthandler write the stack to a file when a fatal signal kills the process."""

    def __init__(self, path: str) -> None:
        file = _OpenFile(path)
        faulthandler.enable(file)
        # Only faulthandler holds the file, so it is gone if the script enables its own handler.
        self._file = weakref.ref(file)

    def reopen_if_closed(self) -> None:
        file = self._file()
        if file and not file.is_open():
            faulthandler.disable()  # so that it is off if the file cannot be opened
            faulthandler.enable(file)


def _move_up(descriptor: int) -> int:
    """Give a descriptor a high number, which the script's own files are unlikely to get.

    New files get the lowest free number, and faulthandler cannot check its file during a crash.
    """
    with suppress(ImportError, OSError, ValueError):
        import fcntl
        import resource

        limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _USUAL_LIMIT)
        high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, limit - _RESERVED)
        os.close(descriptor)
        return high
    return descriptor
