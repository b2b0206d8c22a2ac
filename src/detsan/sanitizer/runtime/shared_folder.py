"""The folder through which a run's processes communicate, and in which its bundles are saved."""

import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

ENVIRONMENT_VARIABLE = "DETSAN_RUN"
_HOME = ".detsan"
_RUN_NAME = re.compile(r"\d{4}-\d{6}-[0-9a-f]{4}")  # a folder that the user renames is kept
_KEPT_RUNS = 10
_ABANDONED_S = 7 * 24 * 3600  # without a sign of life. A scheduler may suspend a job for days


@dataclass(frozen=True)
class SharedFolder:
    path: Path

    @classmethod
    def create(cls) -> "SharedFolder":
        """Create it under the working folder, which cluster nodes usually share, unlike /tmp."""
        try:
            home = Path.cwd() / _HOME
            home.mkdir(exist_ok=True)
            (home / ".gitignore").write_text("*\n")
            return cls._create_in(home)
        except OSError:
            return cls._create_in(Path(tempfile.mkdtemp(prefix="detsan-")))

    @classmethod
    def _create_in(cls, home: Path) -> "SharedFolder":
        folder = cls(home / f"{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        folder.live.mkdir(parents=True)
        return folder

    @property
    def live(self) -> Path:
        """The subfolder for files that are deleted when the run ends."""
        return self.path / "live"

    @property
    def settings(self) -> Path:
        return self.live / "settings.json"

    def claim(self, key: str) -> bool:
        """True only for the first process that claims this key, which then prints the finding."""
        try:
            (self.live / f"{sha256(key.encode(errors='replace')).hexdigest()[:16]}.shown").touch(
                exist_ok=False
            )
        except FileExistsError:
            return False
        except OSError:
            pass  # printing twice is better than not printing
        return True

    def mark_alive(self) -> None:
        os.utime(self.path)

    def remove_old_runs(self) -> None:
        """Keep the folders of the newest runs, and of all that may still be running."""
        with suppress(OSError):  # another run is doing the same
            runs = [path for path in self.path.parent.iterdir() if _RUN_NAME.fullmatch(path.name)]
            ages = {path: time.time() - path.stat().st_mtime for path in runs}
            ended = [p for p in runs if ages[p] > _ABANDONED_S or not SharedFolder(p).live.exists()]
            for path in sorted(ended, key=ages.__getitem__)[_KEPT_RUNS:]:
                shutil.rmtree(path, ignore_errors=True)

    def clean_up(self) -> None:
        """Remove everything except the bundles of the newest runs."""
        shutil.rmtree(self.live, ignore_errors=True)
        with suppress(OSError):
            self.path.rmdir()
        self.remove_old_runs()
        home = self.path.parent
        with suppress(OSError):
            if os.listdir(home) == [".gitignore"]:
                (home / ".gitignore").unlink()
            home.rmdir()
