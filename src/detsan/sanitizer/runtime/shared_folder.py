"""The folder through which a run's processes communicate, and where its bundles end up.

A script may list, copy or commit its working folder. So the shared folder lies outside it, and
bundles move to `.detsan/` in the working folder only once the command has ended.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from detsan.errors import DetsanError

ENVIRONMENT_VARIABLE = "DETSAN_RUN"
HOST_VARIABLE = "DETSAN_HOST"  # the launcher's machine
CHOICE_VARIABLE = "DETSAN_SHARED_DIR"
# Claimed once the script scores results against a ground truth that does not come with its batches.
FIXED_TRUTH = "fixed ground truth"

_HOME, _TEMPORARY = ".detsan", "detsan-"
_RUN_NAME = re.compile(r"\d{4}-\d{6}-[0-9a-f]{4}")  # a folder that the user renames is kept
_KEPT_RUNS = 10
_ABANDONED_S = 7 * 24 * 3600  # without a sign of life. A scheduler may suspend a job for days
_REMOTE_LAUNCHERS = """srun salloc mpirun mpiexec mpiexec.hydra aprun jsrun blaunch pbsdsh ssh pdsh
    deepspeed horovodrun""".split()
_HOST_LISTS = ("PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE")  # of PBS, LSF and Grid Engine


@dataclass(frozen=True)
class SharedFolder:
    path: Path

    @classmethod
    def create(cls, command: Sequence[str] = ()) -> "SharedFolder":
        """Create it where all processes of the command can reach it, or else only this one."""
        folder = cls(_new_run(_homes_for(command)))
        folder.live.mkdir()
        if os.access(".", os.W_OK):
            destination = Path.cwd() / _HOME / folder.path.name
            (folder.live / "destination").write_bytes(os.fsencode(destination))
        return folder

    @property
    def live(self) -> Path:
        """The subfolder for files that are deleted when the run ends."""
        return self.path / "live"

    @property
    def settings(self) -> Path:
        return self.live / "settings.json"

    @property
    def destination(self) -> Path:
        """Where the bundles in this folder will be after the run."""
        with suppress(OSError):
            return Path(os.fsdecode((self.live / "destination").read_bytes()))
        return self.path

    def claim(self, key: str) -> bool:
        """Return True to the first process that claims this key, which then prints the finding."""
        try:
            self._claim_file(key).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass  # printing twice is better than not printing
        return True

    def is_claimed(self, key: str) -> bool:
        return os.path.exists(self._claim_file(key))

    def _claim_file(self, key: str) -> Path:
        return self.live / f"{sha256(key.encode(errors='replace')).hexdigest()[:16]}.shown"

    def forget_claims(self) -> None:
        for file in self.live.glob("*.shown"):
            file.unlink(missing_ok=True)

    def mark_alive(self) -> None:
        os.utime(self.path)

    def clean_up(self) -> None:
        """Move the bundles to their destination, and remove everything else."""
        destination = self.destination
        shutil.rmtree(self.live, ignore_errors=True)
        if not any(self.path.glob("rank-*")):
            shutil.rmtree(self.path, ignore_errors=True)
        elif not destination.exists():  # or else it is this very folder, perhaps through a link
            try:
                _make_home(destination.parent)
                shutil.copytree(self.path, destination, ignore=shutil.ignore_patterns("live"))
                shutil.rmtree(self.path, ignore_errors=True)
            except OSError:  # as on a full disk. `find_bundle` finds them where they are
                shutil.rmtree(destination, ignore_errors=True)
        for home in {self.path.parent, destination.parent}:
            _remove_old_runs(home)


def new_bundle_folder() -> Path:
    """Create the folder for the bundles of a process that has no launcher."""
    folder = _new_run([Path(_HOME)])
    _remove_old_runs(folder.parent)
    return folder


def find_bundle(path: Path, *homes: Path) -> Path:
    """Return where a bundle is now. It has not reached `path` if its run is going or was killed."""
    if path.exists() or _HOME not in path.parts:
        return path
    inside = path.parts[len(path.parts) - path.parts[::-1].index(_HOME) :]
    temporary = Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*")
    known = [*homes, *_homes_for(()), *_homes_nearby(), *temporary]
    places = (home.joinpath(*inside) for home in known)
    return next((place for place in places if inside and place.exists()), path)


def _homes_for(command: Sequence[str]) -> list[Path]:
    """Return the folders in which the shared folder may be made, the best first."""
    if chosen := os.environ.get(CHOICE_VARIABLE):
        if not (os.path.isdir(chosen) and os.access(chosen, os.W_OK)):
            raise DetsanError(f"{CHOICE_VARIABLE} must be a writable folder, but is {chosen}")
        return [Path(chosen).absolute() / _HOME]
    with suppress(OSError):  # the working folder may have been deleted
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        is_outside = cache.is_absolute() and not cache.resolve().is_relative_to(Path.cwd())
        homes = [cache / "detsan-runs"] if is_outside else []
        return [*_homes_nearby(), *homes] if command and _may_span_machines(command) else homes
    return []


def _homes_nearby() -> list[Path]:
    """Return places on the working folder's file system, which nodes share even if not a home.

    The best is next to the project. The working folder itself is the last resort.
    """
    here = Path.cwd()
    project = next((path for path in (here, *here.parents) if (path / ".git").exists()), here)
    folders = project.parent, here.parent, here
    return [folder / _HOME for folder in folders if folder.stat().st_dev == here.stat().st_dev]


def _may_span_machines(command: Sequence[str]) -> bool:
    return (
        any(os.path.basename(word) in _REMOTE_LAUNCHERS for word in command)
        or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
        or any(name in os.environ for name in _HOST_LISTS)
    )


def _new_run(homes: Sequence[Path]) -> Path:
    """Create a run's folder in the first of `homes` that allows it, or else in a temporary one."""
    name = f"{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for home in homes:
        with suppress(OSError):
            _make_home(home)
            (home / name).mkdir(parents=True)
            return home.absolute() / name
    (folder := Path(tempfile.mkdtemp(prefix=_TEMPORARY), name)).mkdir()
    return folder


def _make_home(home: Path) -> None:
    home.mkdir(parents=True, exist_ok=True)
    (home / ".gitignore").write_text("*\n")


def _remove_old_runs(home: Path) -> None:
    """Keep the bundles of the newest runs, and the folders of all that may still be running."""
    with suppress(OSError):  # another run is doing the same
        runs = [path for path in home.iterdir() if _RUN_NAME.fullmatch(path.name)]
        ages = {path: time.time() - path.stat().st_mtime for path in runs}
        ended = [path for path in runs if ages[path] > _ABANDONED_S or not (path / "live").exists()]
        for number, path in enumerate(sorted(ended, key=ages.__getitem__)):
            if number >= _KEPT_RUNS or os.listdir(path) == ["live"]:
                shutil.rmtree(path, ignore_errors=True)
        if os.listdir(home) == [".gitignore"]:
            (home / ".gitignore").unlink()
        home.rmdir()
