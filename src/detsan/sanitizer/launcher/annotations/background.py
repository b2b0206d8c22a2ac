"""Running the workers in the background, so that neither the script nor its stderr waits."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from detsan.sanitizer.launcher.annotations.results import Result, name_sources
from detsan.sanitizer.launcher.annotations.sources import source_of
from detsan.sanitizer.runtime.journal import read_opened
from detsan.sanitizer.runtime.opened_files import Candidates
from detsan.sanitizer.runtime.shared_folder import ENVIRONMENT_VARIABLE, SharedFolder

_POLL_S = 0.25
_FINISH_S = 2.0  # the longest wait after the command has ended
_MAX_WORKERS = 32  # in one run, one after another
_NICENESS = 10
# With -m, a file such as yaml.py in the user's folder would replace the library.
_WORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from detsan.sanitizer.launcher.annotations.worker import main; main(*sys.argv[1:3])"
)


class AnnotationChecker:
    """Checks each dataset that the watched processes open, once. Create it before they start."""

    def __init__(self, folder: SharedFolder) -> None:
        self.results: list[Result] = []  # replaced and never changed, so any thread may read it
        self._folder = folder
        self._run_start = folder.live.stat().st_mtime  # by the file system's clock
        self._candidates = Candidates()
        self._sizes: dict[Path, int] = {}
        self._sources: set[str] = set()
        self._waiting: list[Path] = []  # the first one is being checked
        self._failed: list[Path] = []
        self._workers_left = _MAX_WORKERS
        self._worker: subprocess.Popen[bytes] | None = None
        self._worker_lock = threading.Lock()
        self._command_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Start the thread, unless it has started. The launcher must not fork after this."""
        if self._thread.ident is None:
            with suppress(RuntimeError):  # the user's limit of threads is reached
                self._thread.start()

    def finish(self, wait: bool) -> None:
        """Check the last files, for a moment at most."""
        self._command_ended.set()
        self.start()
        if self._thread.is_alive():
            self._thread.join(_FINISH_S if wait else _POLL_S)

    def close(self) -> None:
        self._command_ended.set()
        with self._worker_lock:
            self._workers_left = 0
            if self._worker:
                self._worker.kill()

    def not_seen(self) -> list[str]:
        """What was not checked, for the last line of the run."""
        lists = {"had not finished": list(self._waiting), "failed": list(self._failed)}
        return [
            f"the annotations in {name_sources(paths)}, because their check {outcome}"
            for outcome, paths in lists.items()
            if paths
        ]

    def _run(self) -> None:
        while True:
            has_ended = self._command_ended.is_set()
            self._find_sources()
            if self._waiting and self._workers_left:
                self._check_next()
            elif has_ended:
                return
            else:
                self._command_ended.wait(_POLL_S)

    def _find_sources(self) -> None:
        for file in self._new_files():
            source = source_of(Path(file), self._run_start)
            if source and (real := os.path.realpath(source)) not in self._sources:
                self._sources.add(real)
                self._waiting = [*self._waiting, source]
        # A config comes before label folders: it includes them, and it declares the classes.
        checked = {folder for result in self.results for folder in result.label_folders}
        waiting = [path for path in self._waiting if os.path.realpath(path) not in checked]
        self._waiting = sorted(waiting, key=os.path.isdir)

    def _new_files(self) -> Iterator[str]:
        with suppress(OSError):
            for path in sorted(self._folder.live.glob("*.opened")):
                if (size := path.stat().st_size) != self._sizes.get(path):
                    self._sizes[path] = size
                    yield from filter(self._candidates.add, read_opened(path))

    def _check_next(self) -> None:
        source = self._waiting[0]
        try:
            with self._worker_lock:
                if not self._workers_left:
                    return
                self._workers_left -= 1
                self._worker = worker = _start_worker(source, self._run_start)
            output = worker.communicate()[0]
            if worker.returncode:
                self._failed.append(source)
            elif output:
                self._add(Result.from_json(output.splitlines()[-1]))
        except (OSError, ValueError):
            self._failed.append(source)
        self._waiting = self._waiting[1:]

    def _add(self, new: Result) -> None:
        """Add a result. It replaces the earlier results for the same label folders."""
        folders = set(new.label_folders)
        kept = [r for r in self.results if not (r.label_folders and folders >= {*r.label_folders})]
        self.results = [*kept, new]


def _start_worker(source: Path, run_start: float) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop(ENVIRONMENT_VARIABLE, None)  # an outer run must not watch the worker
    worker = subprocess.Popen(
        [sys.executable, "-c", _WORKER, str(source), repr(run_start), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0),
    )
    with suppress(OSError, AttributeError):
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, worker.pid, niceness)
    with suppress(OSError):  # if memory runs out, Linux kills the worker and not the script
        Path(f"/proc/{worker.pid}/oom_score_adj").write_text("1000")
    return worker
