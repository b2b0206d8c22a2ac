"""Python imports this at start-up, because `detsan run` puts its folder on PYTHONPATH.

Any interpreter may meet this file, so it keeps to syntax that old ones can read.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _enter():  # type: () -> None
    from importlib import import_module, util

    # The interpreter may belong to another environment, so load us by path and leave its
    # own search path alone.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = util.spec_from_file_location("detsan", os.path.join(package, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["detsan"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["detsan"])
    import_module("detsan.runtime.bootstrap").enter("detsan.sanitizer.process")


def _record_old_python():  # type: () -> None
    """The launcher can still look up this interpreter's libraries."""
    import json
    import zlib

    card = json.dumps([".".join(map(str, sys.version_info[:2])), sys.path]).encode()
    name = str(zlib.crc32(card)) + ".old"
    try:
        with open(os.path.join(os.environ["DETSAN_RUN"], "live", name), "wb") as file:
            file.write(card)
    except Exception:
        return  # the run is over, or this machine cannot see its folder


def _run_shadowed_sitecustomize():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    if os.environ.get("DETSAN_RUN"):
        if sys.hexversion >= 0x030A0000:
            _enter()
        else:
            _record_old_python()
    _run_shadowed_sitecustomize()
