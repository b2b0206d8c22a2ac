"""The models that can be asked for by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from detsan.errors import DetsanError
from detsan.models.backbone import BackboneChoice
from detsan.models.rcnn import RCNNConfig, small_rcnn
from detsan.models.sizing import ObjectSizes

# Plain data that `build`s a detector. Stored configs carry a tag, so this can become a union.
DetectorConfig: TypeAlias = RCNNConfig


@dataclass(frozen=True)
class Model:
    """A kind of detector, and how to configure it for each preset."""

    name: str
    masks: bool  # whether it trains on masks and predicts them
    small: Callable[[ObjectSizes, BackboneChoice], DetectorConfig]
    full: Callable[[BackboneChoice], DetectorConfig]


def _rcnn(name: str, *, masks: bool) -> Model:
    return Model(name, masks, partial(small_rcnn, masks=masks), partial(RCNNConfig, masks=masks))


MODELS = {
    model.name: model
    for model in (_rcnn("mask-rcnn", masks=True), _rcnn("faster-rcnn", masks=False))
}


def find_model(name: str) -> Model:
    if name not in MODELS:
        raise DetsanError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]
