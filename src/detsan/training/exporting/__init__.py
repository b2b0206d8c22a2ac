"""Exporting a checkpoint in formats that other programs read."""

from pathlib import Path

from detsan.errors import DetsanError
from detsan.overwriting import require_replaceable
from detsan.training.evaluation.thresholds import Thresholds
from detsan.training.exporting.destinations import destinations
from detsan.training.models.darknet.export import write_darknet_files
from detsan.training.storage.checkpoints import build_detector, read_checkpoint
from detsan.training.storage.weight_files import write_state_dict

__all__ = ["export_checkpoint"]


def export_checkpoint(checkpoint: Path, format: str, out: Path, image: Path | None) -> list[Path]:
    """Write files named after `checkpoint` in `out`. An ONNX model is checked on `image`."""
    stem = checkpoint.stem
    for path, output in destinations(format, out / stem).items():
        require_replaceable(path, output, [checkpoint, image])
    content, settings = read_checkpoint(checkpoint)
    detector = build_detector(content, settings)
    min_scores = Thresholds.choose(
        None, content.get("min_scores"), len(settings.categories)
    ).by_label
    try:
        if format == "onnx":
            from detsan.training.exporting.onnx_file import write_onnx  # needs the export extra

            return [write_onnx(detector, settings, out / f"{stem}.onnx", image, min_scores)]
        if format == "darknet":
            return write_darknet_files(detector, settings.class_names, out / stem)
        return write_state_dict(detector, settings, out / f"{stem}.pt", min_scores)
    except OSError as error:
        raise DetsanError(f"cannot write to {out}: {error.strerror}") from error
