"""The files of each export format, and how to know those of an earlier export."""

import re
from collections.abc import Callable
from pathlib import Path

from detsan.errors import DetsanError
from detsan.overwriting import Output, starts_like
from detsan.training.models.darknet.cfg import parse, render
from detsan.training.models.darknet.weights import SAVED_HEADER
from detsan.training.storage.weight_files import settings_file

_ONNX_METADATA_BYTES = 2**24  # they come last, and hold the class names

_is_settings = starts_like(rb'\{\s*"detsan":\s*\{\s*"format"')
_is_state_dict = starts_like(rb"PK.{,400}\x00network\.")
_is_saved_darknet = starts_like(re.escape(SAVED_HEADER))


def destinations(format: str, stem: Path) -> dict[Path, Output]:
    """Return the files that `format` writes, which are named after `stem`."""
    onnx, state, cfg, weights, names = (
        stem.with_name(f"{stem.name}.{suffix}")
        for suffix in ("onnx", "pt", "cfg", "weights", "names")
    )
    if format == "onnx":
        return {onnx: Output("the model", _is_onnx)}
    # Weights and names have no room for a mark, so the files that go with them must be ours too.
    if format == "darknet":
        is_export = _all_of({cfg: _is_rendered, weights: _is_saved_darknet})
        return {
            cfg: Output("the network", lambda path: _is_exported_cfg(path) or is_export(path)),
            weights: Output("the weights", is_export),
            names: Output("the class names", is_export),
        }
    settings = settings_file(state)
    return {
        state: Output("the weights", _all_of({settings: _is_settings, state: _is_state_dict})),
        settings: Output("the settings", _is_settings),
    }


def _all_of(tests: dict[Path, Callable[[Path], bool]]) -> Callable[[Path], bool]:
    return lambda _: all(path.is_file() and test(path) for path, test in tests.items())


def _is_onnx(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _ONNX_METADATA_BYTES, 0))
        return b"detsan_version" in file.read()


def _is_rendered(path: Path) -> bool:
    """Whether a .cfg has exactly our layout. One written by hand has comments or other spacing."""
    try:
        text = path.read_text("utf-8")
        return render(parse(text, path.name)) == text
    except (UnicodeError, DetsanError):
        return False


def _is_exported_cfg(path: Path) -> bool:
    return _is_rendered(path) and "letter_box=1" in path.read_text("utf-8").splitlines()
