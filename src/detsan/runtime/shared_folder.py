"""The folder through which a run's processes communicate, and in which its bundles are saved."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

ENVIRONMENT_VARIABLE = "DETSAN_RUN"
_HOME = ".detsan"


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

    def clean_up(self) -> None:
        """Remove everything except the bundles."""
        shutil.rmtree(self.live, ignore_errors=True)
        home = self.path.parent
        with suppress(OSError):
            self.path.rmdir()
            if os.listdir(home) == [".gitignore"]:
                (home / ".gitignore").unlink()
            home.rmdir()
