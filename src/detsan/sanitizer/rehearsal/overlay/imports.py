"""Importing modules that the script has written, as `torch.hub.load` does after a download."""

import os
import sys
from importlib import _bootstrap_external as file_imports
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

from detsan.sanitizer.rehearsal.overlay.layers import Layers, real_os
from detsan.sanitizer.runtime.patches import Function, Patches

# Importing torch makes thousands of calls, which should not wait for the overlay.
_INSTALLED = tuple(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix))


def redirect_imports(layers: Layers, patches: Patches) -> None:
    """The import system has its own `os`, which the overlay's functions do not replace."""

    def overlaid(name: str) -> Function:
        return lambda path: getattr(real_os if path.startswith(_INSTALLED) else os, name)(path)

    def reading(get_data: Function) -> Function:
        return lambda loader, path: get_data(
            loader, path if str(path).startswith(_INSTALLED) else layers.to_read(path)
        )

    functions = vars(vars(file_imports)["_os"]) | {n: overlaid(n) for n in ("stat", "listdir")}
    patches.set(file_imports, "_os", SimpleNamespace(**functions))
    patches.wrap(SourceFileLoader, "get_data", reading)
