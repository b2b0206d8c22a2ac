"""The processes that check annotations and judge the trace, so that the run does not wait."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detsan.sanitizer.runtime.shared_folder import ENVIRONMENT_VARIABLE, SharedFolder

_NICENESS = 10
_DETACH = "import os; os.fork() and os._exit(0); "


class Worker:
    """Calls `main` of a module of the sanitizer, which prints its answers as lines of JSON.

    No method blocks or starts a thread, since the caller may be a training loop that forks.
    """

    def __init__(
        self,
        module: str,
        folder: SharedFolder,
        arguments: Sequence[str] = (),
        yields: bool = True,
        is_guest: bool = False,
    ) -> None:
        """If it `yields`, it has a low priority.

        If we are a guest in the script's process, the worker is not a child of that, but has a
        process group of its own. So neither os.wait() nor a notebook's interrupt reaches it.
        """
        self._is_detached = is_guest and sys.platform == "linux"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment.pop(ENVIRONMENT_VARIABLE, None)  # an outer run must not watch the worker
        # With -m, a file such as yaml.py in the user's folder would replace the library.
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
            f"from detsan.sanitizer.{module} import main; main(*sys.argv[1:])"
        )
        self._answers, self._taken = folder.live / f"{module}.answers", 0
        with open(self._answers, "wb") as answers:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _DETACH * self._is_detached + code, *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=answers,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=self._is_detached,
                creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0),
            )
        with suppress(OSError, AttributeError):
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS * yields
            kind = os.PRIO_PGRP if self._is_detached else os.PRIO_PROCESS
            os.setpriority(kind, self._process.pid, niceness)
        with suppress(OSError):  # if memory runs out, Linux kills the worker and not the script
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")
        if self._is_detached:
            self._process.wait()

    def ask(self, request: Any) -> None:
        """Write a line of JSON to its stdin."""
        if self._process.stdin and not self._has_ended():  # SIGPIPE may be fatal here
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def answers(self, kind: Any) -> list[Any]:
        """Return its new answers as values of this type. Raises OSError if it ended without one."""
        has_ended = self._has_ended()
        with open(self._answers, "rb") as file:
            file.seek(self._taken)
            lines = [line for line in file if line.endswith(b"\n")]
        if not lines:
            if has_ended:
                raise ChildProcessError("the worker ended without an answer")
            return []
        import msgspec

        self._taken += sum(map(len, lines))
        # msgspec's own parser refuses undecodable file names.
        return [msgspec.convert(json.loads(line), kind) for line in lines]

    def close(self) -> None:
        with suppress(OSError), self._process:  # which closes its pipe and waits for it
            if self._is_detached and not self._has_ended():
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def _has_ended(self) -> bool:
        if not (self._is_detached and self._process.stdin):
            return self._process.poll() is not None
        errors = select.poll()
        errors.register(self._process.stdin, 0)  # a pipe has one once its reader is gone
        return bool(errors.poll(0))
