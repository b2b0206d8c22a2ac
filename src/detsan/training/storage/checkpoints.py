"""Checkpoints. They hold only tensors and plain values, so loading one runs no code."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch

from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.models import Detector
from detsan.training.settings import RunSettings

FORMAT = 1
HEADER_KEY = "detsan"
_DETECTOR_PREFIX = "detector."  # so that the Lightning module can load "state_dict" as it is


def make_header(settings: RunSettings) -> dict[str, Any]:
    """What says whose weights a checkpoint or an exported state dict holds."""
    return {HEADER_KEY: {"format": FORMAT, "settings": msgspec.to_builtins(settings)}}


def read_header(document: Any, path: Path) -> RunSettings:
    """The reverse of `make_header`. Anything but a later format is the caller's to explain."""
    header = document[HEADER_KEY]
    if header["format"] > FORMAT:
        raise DetsanError(f"{path} was written by a later detsan; upgrade to read it")
    return msgspec.convert(header["settings"], RunSettings)


def save_checkpoint(path: Path, detector: Detector, settings: RunSettings, **more: Any) -> None:
    """A failed or interrupted save leaves the earlier file whole."""
    state = detector.state_dict(prefix=_DETECTOR_PREFIX)
    checkpoint = {**make_header(settings), "state_dict": state, **more}
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    except (OSError, RuntimeError) as error:  # torch may report a full disk as the second
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DetsanError(f"cannot write {path}: {getattr(cause, 'strerror', cause)}") from error


def read_checkpoint(path: Path) -> tuple[dict[str, Any], RunSettings]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        return checkpoint, read_header(checkpoint, path)
    except DetsanError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise DetsanError(f"{path} is not a detsan checkpoint, or is damaged") from error


def load_weights(detector: Detector, checkpoint: dict[str, Any]) -> None:
    state = checkpoint["state_dict"]
    detector.load_state_dict({k.removeprefix(_DETECTOR_PREFIX): v for k, v in state.items()})


def load_detector(path: Path) -> tuple[Detector, RunSettings]:
    """The detector on the CPU, ready to detect. Nothing is downloaded."""
    checkpoint, settings = read_checkpoint(path)
    detector = settings.detector.build(len(settings.categories))
    load_weights(detector, checkpoint)
    return detector.eval(), settings
