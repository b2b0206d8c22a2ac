"""Loading earlier weights into a detector, also when they were trained on other classes."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from detsan.datasets.text import match_class_names
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.training.checkpoints import State, read_weights
from detsan.training.models import Detector, DetectorConfig
from detsan.training.models.darknet.cfg import parse, render
from detsan.training.models.darknet.network import DarknetNetwork
from detsan.training.models.yolo.detector import YOLO, DarknetConfig, YOLOConfig
from detsan.training.run_folder import find_checkpoint
from detsan.training.splits import EarlierRun

_MASK_BRANCH = "network.roi_heads.mask_"
_STEP_COUNTER = "num_batches_tracked"  # a frozen BatchNorm has none


class _ClassRows(NamedTuple):
    """The layout of an output layer's first axis: per group, shared entries and then classes."""

    groups: int  # YOLO's anchors
    shared: int  # YOLO's box and objectness, or an R-CNN's background
    width: int = 1  # rows per entry

    def class_count(self, tensor: Tensor) -> int:
        return len(tensor) // (self.groups * self.width) - self.shared

    def shape(self, like: Tensor, class_count: int) -> tuple[int, ...]:
        return (self.groups * (self.shared + class_count) * self.width, *like.shape[1:])

    def merged(self, current: Tensor, loaded: Tensor, labels: dict[int, int]) -> Tensor:
        """Copy `current`, and take from `loaded` the shared entries and the matched classes."""
        merged, source = (
            tensor.reshape(self.groups, self.shared + self.class_count(tensor), -1)
            for tensor in (current.clone(), loaded.to(current))
        )
        merged[:, : self.shared] = source[:, : self.shared]
        for label, loaded_label in labels.items():
            merged[:, self.shared + label] = source[:, self.shared + loaded_label]
        return merged.reshape(current.shape)


def read_earlier_run(path: Path) -> EarlierRun | None:
    """Read about the run behind a run folder, checkpoint or export. Other weights give None.

    Pass the `detector` of its settings through `for_classes` to build it for another dataset.
    """
    file = read_weights(path)
    if file.settings is None:
        return None
    return EarlierRun.of(find_checkpoint(path), file.settings, file.split)


def for_classes(config: DetectorConfig, class_count: int) -> DetectorConfig:
    """Adapt an architecture to a number of classes. Only a Darknet .cfg stores that number."""
    if not (isinstance(config, YOLOConfig) and isinstance(config.network, DarknetConfig)):
        return config
    sections = parse(config.network.text, config.network.name)
    for before, section in pairwise(sections):
        if section.kind == "yolo":
            anchors = before.count("filters") // (5 + section.count("classes"))
            before.values["filters"] = str(anchors * (5 + class_count))
            section.values["classes"] = str(class_count)
    return replace(config, network=replace(config.network, text=render(sections)))


def start_from(detector: Detector, path: Path, class_names: Sequence[str]) -> str:
    """Load the weights at `path` into `detector`, and return a message on what was loaded.

    Weights that do not fit raise `DetsanError`, and leave the detector unchanged.
    """
    file = read_weights(path)
    current, loaded = (
        {key: tensor for key, tensor in state.items() if not key.endswith(_STEP_COUNTER)}
        for state in (detector.state_dict(), file.state)
    )
    remark = ""
    if _has_masks(current) != _has_masks(loaded):
        remark = "; the mask head " + (
            "starts from random weights" if _has_masks(current) else "is not used"
        )
        current, loaded = _without_masks(current), _without_masks(loaded)

    layouts = _class_rows(detector, current)
    counts = (rows.class_count(loaded[key]) for key, rows in layouts.items() if key in loaded)
    loaded_count = max(1, next(counts, len(class_names)))
    shapes = {key: tuple(tensor.shape) for key, tensor in current.items()}
    shapes |= {key: rows.shape(current[key], loaded_count) for key, rows in layouts.items()}
    if mismatch := _find_mismatch(shapes, loaded):
        raise DetsanError(f"cannot start from {path}: {mismatch}. {file.advice}")

    labels, classes = _match_classes(class_names, file.class_names, loaded_count)
    merged = {key: rows.merged(current[key], loaded[key], labels) for key, rows in layouts.items()}
    detector.load_state_dict(detector.state_dict() | loaded | merged)
    return f"starting from {path}: {classes}{remark}"


def _has_masks(state: State) -> bool:
    return any(key.startswith(_MASK_BRANCH) for key in state)


def _without_masks(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if not key.startswith(_MASK_BRANCH)}


def _class_rows(detector: Detector, state: State) -> dict[str, _ClassRows]:
    """Find the tensors of `state` whose shapes depend on the number of classes."""
    if isinstance(detector, YOLO):
        network = detector.network
        if isinstance(network, DarknetNetwork):
            kinds = [section.kind for section in network.sections]
            outputs = [f"layers.{n - 1}" for n, kind in enumerate(kinds) if kind == "yolo"]
        else:
            outputs = [f"predictors.{level}.1" for level in range(len(network.scales))]
        each = zip(outputs, network.scales, strict=True)
        layers = {name: _ClassRows(len(scale.anchors), shared=5) for name, scale in each}
    else:
        layers = {
            "roi_heads.box_predictor.cls_score": _ClassRows(1, shared=1),
            "roi_heads.box_predictor.bbox_pred": _ClassRows(1, shared=1, width=4),
            "roi_heads.mask_predictor.mask_fcn_logits": _ClassRows(1, shared=1),
        }
    return {
        key: rows
        for name, rows in layers.items()
        for key in state
        if key.startswith(f"network.{name}.")
    }


def _find_mismatch(shapes: dict[str, tuple[int, ...]], loaded: State) -> str | None:
    for key, shape in shapes.items():
        if key not in loaded:
            return f"it has no {key}"
        if loaded[key].shape != shape:
            return f"its {key} has shape {tuple(loaded[key].shape)}, where this model needs {shape}"
        if not loaded[key].isfinite().all():
            return f"its {key} is not finite"
    extra = next((key for key in loaded if key not in shapes), None)
    return extra and f"it has {extra}, which this model does not have"


def _match_classes(
    names: Sequence[str], loaded_names: Sequence[str] | None, loaded_count: int
) -> tuple[dict[int, int], str]:
    """Map our labels to the file's labels, and describe the match for the user."""
    if loaded_names is None or len(loaded_names) != loaded_count:
        unnamed = f"it has {counted(loaded_count, 'class')} and no names"
        if loaded_count != len(names):
            return {}, f"{unnamed}, so every class starts from random weights"
        return {n: n for n in range(loaded_count)}, f"{unnamed}, so they are matched by position"
    matches = enumerate(match_class_names(names, loaded_names))
    labels = {label: loaded for label, loaded in matches if loaded is not None}
    if len(labels) == len(names):
        return labels, "all classes match by name"
    matched = f"matched {len(labels)} of {counted(len(names), 'class')} by name"
    return labels, f"{matched}, and the others start from random weights"
