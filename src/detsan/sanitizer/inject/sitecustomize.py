"""Python imports this at start-up, because `detsan run` puts its folder on PYTHONPATH.

Any interpreter may import this file, so it uses only syntax that old ones can read.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_detsan():  # type: () -> None
    from importlib import import_module, util

    # The interpreter may belong to another environment, so load detsan by its path and do
    # not change sys.path.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = util.spec_from_file_location("detsan", os.path.join(package, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["detsan"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["detsan"])
    import_module("detsan.sanitizer.bootstrap").start_process("detsan.sanitizer.process")


def _record_old_python():  # type: () -> None
    """Write the version and sys.path, so that the launcher can look up the libraries."""
    import json
    import zlib

    record = json.dumps([".".join(map(str, sys.version_info[:2])), sys.path]).encode()
    name = str(zlib.crc32(record)) + ".old"
    try:
        with open(os.path.join(os.environ["DETSAN_RUN"], "live", name), "wb") as file:
            file.write(record)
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
            _start_detsan()
        else:
            _record_old_python()
    _run_shadowed_sitecustomize()
