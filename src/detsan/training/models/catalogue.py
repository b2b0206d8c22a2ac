"""The models that can be chosen by name."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from detsan.findings.wording import require_choice
from detsan.training.models.rcnn.detector import RCNNConfig
from detsan.training.models.yolo.detector import YOLOConfig

# Plain data that has a `name` and `build`s a detector. Stored configs have a tag for their type.
DetectorConfig: TypeAlias = RCNNConfig | YOLOConfig


@dataclass(frozen=True)
class Model:
    name: str
    family: Literal["rcnn", "yolo"]
    masks: bool = False  # whether it trains on masks and predicts them


MODELS = {
    model.name: model
    for model in (
        Model("mask-rcnn", "rcnn", masks=True),
        Model("faster-rcnn", "rcnn"),
        Model("yolov3", "yolo"),
    )
}


def find_model(name: str) -> Model:
    require_choice("model", name, MODELS)
    return MODELS[name]
