"""Loading the object that a `module:name` reference points to."""

import importlib
import inspect
import os
import re
import sys
import traceback
from functools import reduce
from pathlib import Path
from typing import Any

from detsan.errors import DetsanError
from detsan.findings import Location
from detsan.sanitizer.runtime.ownership import choose_location


def load(reference: str) -> Any:
    """Import the object. If it is a function or a class, call it with no arguments."""
    module_name, _, name = reference.rpartition(":")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).parent.resolve()), Path(module_name).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        found = reduce(getattr, name.split("."), importlib.import_module(module_name))
        return found() if inspect.isroutine(found) or inspect.isclass(found) else found
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place, _ = choose_location([Location(frame.filename, frame.lineno) for frame in frames])
        where = f" ({place.nearby()})" if place else ""
        cause = re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")
        raise DetsanError(f"cannot load {reference}: {cause}{where}") from error
