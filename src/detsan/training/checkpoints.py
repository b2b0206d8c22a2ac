"""Checkpoints: Lightning's own, with the run's settings and a format version added.

They hold only tensors and plain values, so loading one runs no code.
"""

from pathlib import Path
from typing import Any

import msgspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.models import Detector
from detsan.training.settings import RunSettings

FORMAT = 1
_OUR_KEY = "detsan"
_DETECTOR_PREFIX = "detector."


class CheckpointWriter(TorchCheckpointIO):
    """A failed or interrupted save leaves the earlier file whole."""

    def __init__(self, settings: RunSettings) -> None:
        self._header = {"format": FORMAT, "settings": msgspec.to_builtins(settings)}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        try:
            with replacing(Path(path)) as partial:
                torch.save(checkpoint | {_OUR_KEY: self._header}, partial)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
            raise DetsanError(f"cannot write {path}: {error}") from error


def load_detector(path: Path) -> tuple[Detector, RunSettings]:
    """The detector on the CPU, ready to detect. Nothing is downloaded."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        header = checkpoint[_OUR_KEY]
        is_later = header["format"] > FORMAT
    except Exception as error:  # unpickling can raise anything
        raise DetsanError(f"{path} is not a detsan checkpoint, or is damaged") from error
    if is_later:
        raise DetsanError(f"{path} was written by a later detsan; upgrade to read it")
    settings = msgspec.convert(header["settings"], RunSettings)
    detector = settings.detector.build(len(settings.categories))
    state = checkpoint["state_dict"]
    detector.load_state_dict({k.removeprefix(_DETECTOR_PREFIX): v for k, v in state.items()})
    return detector.eval(), settings
