"""A checkpoint as files that other programs read."""

from pathlib import Path

from detsan.errors import DetsanError
from detsan.models.darknet.export import write_darknet_files
from detsan.training.checkpoints import load_detector


def export_darknet(checkpoint: Path, out: Path) -> list[Path]:
    detector, settings = load_detector(checkpoint)
    names = [category.name for category in settings.categories]
    try:
        return write_darknet_files(detector, names, out / checkpoint.stem)
    except OSError as error:
        raise DetsanError(f"cannot write to {out}: {error.strerror}") from error
