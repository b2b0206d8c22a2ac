"""Starting a detector from the weights of another, which may have had other classes."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.models import Detector, DetectorConfig
from detsan.models.darknet.cfg import parse, render
from detsan.models.darknet.network import DarknetNetwork
from detsan.models.yolo.detector import YOLO, DarknetConfig, YOLOConfig
from detsan.training.settings import RunSettings
from detsan.training.storage.weight_files import State, read_weights

_MASK_BRANCH = "network.roi_heads.mask_"
_STEP_COUNTER = "num_batches_tracked"  # a frozen BatchNorm has none


class _ClassRows(NamedTuple):
    """A tensor's first axis runs over groups, then over shared entries followed by the classes."""

    groups: int  # YOLO's anchors
    shared: int  # YOLO's box and objectness, or an R-CNN's background
    width: int = 1  # rows to an entry

    def class_count(self, tensor: Tensor) -> int:
        return len(tensor) // (self.groups * self.width) - self.shared

    def shape(self, like: Tensor, class_count: int) -> tuple[int, ...]:
        return (self.groups * (self.shared + class_count) * self.width, *like.shape[1:])

    def merged(self, own: Tensor, given: Tensor, labels: dict[int, int]) -> Tensor:
        """A copy of `own` with the shared entries of `given`, and those that `labels` map to."""
        merged, source = (
            tensor.reshape(self.groups, self.shared + self.class_count(tensor), -1)
            for tensor in (own.clone(), given.to(own))
        )
        merged[:, : self.shared] = source[:, : self.shared]
        for label, theirs in labels.items():
            merged[:, self.shared + label] = source[:, self.shared + theirs]
        return merged.reshape(own.shape)


def read_architecture(path: Path) -> RunSettings | None:
    """The settings of one of our runs, checkpoints or exports; None for other weights.

    Pass their `detector` through `for_classes` before building it for another dataset.
    """
    return read_weights(path).settings


def for_classes(config: DetectorConfig, class_count: int) -> DetectorConfig:
    """The same architecture for that many classes. Only a Darknet .cfg spells their number out."""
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
    """Load what `path` holds into `detector`, and say in a sentence what was taken.

    Weights that do not fit raise `DetsanError`, and leave the detector as it was.
    """
    file = read_weights(path)
    own, given = (
        {key: tensor for key, tensor in state.items() if not key.endswith(_STEP_COUNTER)}
        for state in (detector.state_dict(), file.state)
    )
    remark = ""
    if _has_masks(own) != _has_masks(given):
        remark = "; the mask head " + ("starts afresh" if _has_masks(own) else "is not used")
        own, given = _without_masks(own), _without_masks(given)

    layouts = _class_rows(detector, own)
    counts = (rows.class_count(given[key]) for key, rows in layouts.items() if key in given)
    given_count = max(1, next(counts, len(class_names)))
    shapes = {key: tuple(tensor.shape) for key, tensor in own.items()}
    shapes |= {key: rows.shape(own[key], given_count) for key, rows in layouts.items()}
    if misfit := _find_misfit(shapes, given):
        raise DetsanError(f"cannot start from {path}: {misfit}. {file.advice}")

    labels, classes = _match_classes(class_names, file.class_names, given_count)
    merged = {key: rows.merged(own[key], given[key], labels) for key, rows in layouts.items()}
    detector.load_state_dict(detector.state_dict() | given | merged)
    return f"starting from {path}: {classes}{remark}"


def _has_masks(state: State) -> bool:
    return any(key.startswith(_MASK_BRANCH) for key in state)


def _without_masks(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if not key.startswith(_MASK_BRANCH)}


def _class_rows(detector: Detector, state: State) -> dict[str, _ClassRows]:
    """The tensors of `state` whose shapes depend on the number of classes."""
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


def _find_misfit(shapes: dict[str, tuple[int, ...]], given: State) -> str | None:
    for key, shape in shapes.items():
        if key not in given:
            return f"it has no {key}"
        if given[key].shape != shape:
            return f"its {key} has shape {tuple(given[key].shape)}, where this model needs {shape}"
        if not given[key].isfinite().all():
            return f"its {key} is not finite"
    extra = next((key for key in given if key not in shapes), None)
    return extra and f"this model has no place for its {extra}"


def _match_classes(
    names: Sequence[str], given_names: Sequence[str] | None, given_count: int
) -> tuple[dict[int, int], str]:
    """The file's label for each of ours that it knows, and the same in words."""
    if given_names is None or len(given_names) != given_count:
        unnamed = f"it has {counted(given_count, 'class')} and no names"
        if given_count != len(names):
            return {}, f"{unnamed}, so every class starts afresh"
        return {n: n for n in range(given_count)}, f"{unnamed}, so they are kept in their order"
    exact = {name: label for label, name in enumerate(given_names)}
    folded = {name.casefold(): label for name, label in exact.items()}
    labels = {
        label: exact.get(name, folded[name.casefold()])
        for label, name in enumerate(names)
        if name.casefold() in folded
    }
    if len(labels) == len(names):
        return labels, "it knows every class by name"
    known = f"it knows {len(labels)} of {counted(len(names), 'class')} by name"
    return labels, f"{known}, and new ones start afresh"
