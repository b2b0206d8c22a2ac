"""Checkpoints, exported weights and torchvision's weights. Reading them runs no code."""

import io
import json
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from detsan.errors import DetsanError
from detsan.files import replacing, write_atomically
from detsan.training.models import Detector, DetectorConfig
from detsan.training.run_folder import find_checkpoint
from detsan.training.settings import RunSettings

FORMAT = 1
HEADER_KEY = "detsan"
_DETECTOR_PREFIX = "detector."  # so that the Lightning module can load "state_dict" as it is

State = dict[str, Tensor]

_DETSAN_ADVICE = "Pass the --model, --preset and --backbone that it was trained with"
_TORCHVISION_ADVICE = (
    "Of torchvision's models, fasterrcnn_resnet50_fpn and maskrcnn_resnet50_fpn fit an R-CNN "
    "with --preset full; the _v2 ones do not"
)
_TORCHVISION_RENAMES = (
    # Before 0.13, these convolutions were not wrapped in blocks.
    (r"(inner_blocks|layer_blocks)\.(\d+)\.(weight|bias)", r"\1.\2.0.\3"),
    (r"rpn\.head\.conv\.(weight|bias)", r"rpn.head.conv.0.0.\1"),
    *((rf"mask_head\.mask_fcn{n + 1}\.", f"mask_head.{n}.0.") for n in range(4)),
    (r"box_head\.fc6\.", "box_head.1."),
    (r"box_head\.fc7\.", "box_head.3."),
    (r"^backbone\.body\.", "backbone.stages.body."),
    (r"^", "network."),
)


def _make_header(settings: RunSettings) -> dict[str, Any]:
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
    checkpoint = {**_make_header(settings), "state_dict": state, **more}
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
    return build_detector(checkpoint, settings.detector, len(settings.categories)), settings


def build_detector(
    checkpoint: dict[str, Any], config: DetectorConfig, class_count: int
) -> Detector:
    """Build a detector with a checkpoint's weights, on the CPU and in eval mode."""
    detector = config.build(class_count)
    load_weights(detector, checkpoint)
    return detector.eval()


class WeightFile(NamedTuple):
    state: State  # with detsan's key names
    class_names: Sequence[str] | None = None  # by label
    settings: RunSettings | None = None
    advice: str = _DETSAN_ADVICE  # shown if the weights do not fit the model
    split: str | None = None  # as in a checkpoint


def write_state_dict(
    detector: Detector, settings: RunSettings, path: Path, min_scores: Sequence[float] | None = None
) -> list[Path]:
    """Write a plain state dict, and next to it a JSON file with the run's settings."""
    state = {key: tensor.contiguous() for key, tensor in detector.state_dict().items()}
    file = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save(state, file)
    # First, since a later export knows the weights by it.
    about = _make_header(settings) | {"min_scores": min_scores}
    write_atomically(settings_file(path), json.dumps(about, indent=2) + "\n")
    with replacing(path) as partial:
        partial.write_bytes(file.getbuffer())
    return [path, settings_file(path)]


def read_weights(path: Path) -> WeightFile:
    """Read a run folder, a checkpoint, an exported state dict or a torchvision R-CNN."""
    if not path.exists():
        raise DetsanError(f"there is no run or weights file at {path}")
    path = find_checkpoint(path)
    saved = _load(path)
    if HEADER_KEY in saved:
        detector, settings = load_detector(path)
        return _from_detsan(detector.state_dict(), settings)._replace(split=saved.get("split"))
    inner = saved["model"] if isinstance(saved.get("model"), Mapping) else saved
    state = {
        str(key).removeprefix("module."): value  # added by DistributedDataParallel
        for key, value in inner.items()
        if isinstance(value, Tensor) and value.dim()
    }
    if any(key.startswith("network.") for key in state):
        return _from_detsan(state, _read_settings(settings_file(path)))
    if "roi_heads.box_predictor.cls_score.weight" in state:
        return _from_torchvision(state)
    raise DetsanError(
        f"{path} holds neither a detsan detector nor a torchvision R-CNN. "
        "For a backbone's weights, use --backbone-weights"
    )


def _load(path: Path) -> Mapping[Any, Any]:
    # torchvision's reference scripts save their parsed flags. PyTorch 2.4 cannot allow them here.
    allowing: Any = getattr(torch.serialization, "safe_globals", nullcontext)
    try:
        with allowing([Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling can raise anything
        raise DetsanError(
            f"{path} is corrupt, or is not a PyTorch file of tensors and plain values. "
            "For a Darknet .weights file, use --backbone-weights"
        ) from error
    return saved if isinstance(saved, Mapping) else {}


def _from_detsan(state: State, settings: RunSettings | None) -> WeightFile:
    return WeightFile(state, settings.class_names if settings else None, settings)


def _from_torchvision(state: State) -> WeightFile:
    # The file has no class names, but 91 outputs means COCO, including the gaps in its ids.
    coco = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    is_coco = len(state["roi_heads.box_predictor.cls_score.weight"]) == len(coco)
    renamed = {_renamed(key): tensor for key, tensor in state.items()}
    return WeightFile(renamed, coco[1:] if is_coco else None, advice=_TORCHVISION_ADVICE)


def _renamed(key: str) -> str:
    for pattern, replacement in _TORCHVISION_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def settings_file(state_dict: Path) -> Path:
    return state_dict.with_suffix(".settings.json")


def _read_settings(path: Path) -> RunSettings | None:
    if not path.is_file():
        return None
    try:
        return read_header(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise DetsanError(f"{path} is corrupt: export again, or remove it") from error
