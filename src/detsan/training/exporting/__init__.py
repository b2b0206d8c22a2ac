"""Exporting a checkpoint in formats that other programs read."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.overwriting import OutputKind, require_replaceable, starts_like
from detsan.training.checkpoints import (
    build_detector,
    read_checkpoint,
    settings_file,
    write_state_dict,
)
from detsan.training.models.darknet.cfg import parse, render
from detsan.training.models.darknet.network import SAVED_HEADER, DarknetNetwork, save_weights
from detsan.training.models.detector import Detector
from detsan.training.models.yolo.detector import YOLO, DarknetConfig
from detsan.training.prediction.folder import class_list
from detsan.training.validation import Thresholds

_ONNX_METADATA_BYTES = 2**24  # they come last, and hold the class names

_is_settings = starts_like(rb'\{\s*"detsan":\s*\{\s*"format"')
_is_state_dict = starts_like(rb"PK.{,400}\x00network\.")
_is_saved_darknet = starts_like(re.escape(SAVED_HEADER))


def destinations(format: str, stem: Path) -> dict[Path, OutputKind]:
    """Return the files that `format` writes, which are named after `stem`."""
    onnx, state, cfg, weights, names = (
        stem.with_name(f"{stem.name}.{suffix}")
        for suffix in ("onnx", "pt", "cfg", "weights", "names")
    )
    if format == "onnx":
        return {onnx: OutputKind("the model", _is_onnx)}
    # Weights and names have no room for a mark, so the files that go with them must be ours too.
    if format == "darknet":
        is_export = _all_of({cfg: _is_rendered, weights: _is_saved_darknet})
        return {
            cfg: OutputKind("the network", lambda path: _is_exported_cfg(path) or is_export(path)),
            weights: OutputKind("the weights", is_export),
            names: OutputKind("the class names", is_export),
        }
    settings = settings_file(state)
    return {
        state: OutputKind("the weights", _all_of({settings: _is_settings, state: _is_state_dict})),
        settings: OutputKind("the settings", _is_settings),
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


def export_checkpoint(checkpoint: Path, format: str, out: Path, image: Path | None) -> list[Path]:
    """Write files named after `checkpoint` in `out`. An ONNX model is checked on `image`."""
    stem = checkpoint.stem
    for path, output in destinations(format, out / stem).items():
        require_replaceable(path, output, [checkpoint, image])
    content, settings = read_checkpoint(checkpoint)
    class_count = len(settings.categories)
    detector = build_detector(content, settings.detector, class_count)
    min_scores = Thresholds.choose(None, content.get("min_scores"), class_count).by_label
    try:
        if format == "onnx":
            from detsan.training.exporting.onnx_file import write_onnx  # needs the export extra

            return [write_onnx(detector, settings, out / f"{stem}.onnx", image, min_scores)]
        if format == "darknet":
            return write_darknet_files(detector, settings.class_names, out / stem)
        return write_state_dict(detector, settings, out / f"{stem}.pt", min_scores)
    except OSError as error:
        raise DetsanError(f"cannot write to {out}: {error.strerror}") from error


def write_darknet_files(detector: Detector, class_names: Sequence[str], stem: Path) -> list[Path]:
    """Write STEM.cfg, STEM.weights and STEM.names."""
    if not (
        isinstance(detector, YOLO) and isinstance(source := detector.config.network, DarknetConfig)
    ):
        raise DetsanError(
            "only a Darknet network has Darknet files: train yolov3 with --preset full or --cfg"
        )
    assert isinstance(detector.network, DarknetNetwork)
    sections = parse(source.text, source.name)
    sections[0].values["letter_box"] = "1"  # otherwise Darknet would stretch the images
    for section in sections:
        if section.kind == "yolo":
            section.values.setdefault("thresh", "0")  # OpenCV would zero the scores below 0.2
    cfg, weights, names = (stem.with_name(f"{stem.name}.{s}") for s in ("cfg", "weights", "names"))
    write_atomically(cfg, render(sections))  # first, since a later export knows the others by it
    save_weights(detector.network, weights)
    write_atomically(names, class_list(class_names))
    return [cfg, weights, names]
