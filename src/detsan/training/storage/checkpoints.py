"""Saving and loading checkpoints. They hold only tensors and plain values, so no code is run."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch

from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.training.models import Detector
from detsan.training.settings import RunSettings

FORMAT = 1
HEADER_KEY = "detsan"
_DETECTOR_PREFIX = "detector."  # so that the Lightning module can load "state_dict" as it is


def make_header(settings: RunSettings) -> dict[str, Any]:
    """Build the format version and settings that go with a checkpoint or an exported state dict."""
    return {HEADER_KEY: {"format": FORMAT, "settings": msgspec.to_builtins(settings)}}


def read_header(document: Any, path: Path) -> RunSettings:
    """Read the settings from a header. The caller must handle the errors of a corrupt one."""
    header = document[HEADER_KEY]
    if header["format"] > FORMAT:
        raise DetsanError(f"{path} was written by a newer detsan; upgrade to read it")
    return RunSettings.from_stored(header["settings"])


def save_checkpoint(path: Path, detector: Detector, settings: RunSettings, **more: Any) -> None:
    """Write a checkpoint atomically. If the save fails, the earlier file is kept."""
    state = detector.state_dict(prefix=_DETECTOR_PREFIX)
    checkpoint = {**make_header(settings), "state_dict": state, **more}
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())  # otherwise a power cut could leave an empty file
    except (OSError, RuntimeError) as error:  # torch may report a full disk as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DetsanError(f"cannot write {path}: {getattr(cause, 'strerror', cause)}") from error


def read_checkpoint(path: Path) -> tuple[dict[str, Any], RunSettings]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        return checkpoint, read_header(checkpoint, path)
    except DetsanError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise DetsanError(f"{path} is not a detsan checkpoint, or is corrupt") from error


def load_weights(detector: Detector, checkpoint: dict[str, Any]) -> None:
    state = checkpoint["state_dict"]
    detector.load_state_dict({k.removeprefix(_DETECTOR_PREFIX): v for k, v in state.items()})


def load_detector(path: Path) -> tuple[Detector, RunSettings]:
    """Load a detector on the CPU, in eval mode, and its settings. Nothing is downloaded."""
    checkpoint, settings = read_checkpoint(path)
    return build_detector(checkpoint, settings), settings


def build_detector(checkpoint: dict[str, Any], settings: RunSettings) -> Detector:
    detector = settings.detector.build(len(settings.categories))
    load_weights(detector, checkpoint)
    return detector.eval()
