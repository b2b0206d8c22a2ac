"""The detectors, behind one interface.

config = RCNNConfig(BackboneChoice("resnet50.a1_in1k"), masks=True)  # plain data, to store
detector = config.build(class_count=3, weights=HUB)
losses = detector(images, targets)
detections = detector.eval().detect(images)
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from detsan.findings.wording import require_choice
from detsan.training.models.backbone import HUB, BackboneChoice, Weights, find_weights
from detsan.training.models.detector import (
    Detections,
    Detector,
    MaskPatch,
    Target,
)
from detsan.training.models.rcnn.detector import RCNNConfig
from detsan.training.models.sizing import ObjectSizes
from detsan.training.models.yolo.detector import YOLOConfig

__all__ = [
    "HUB",
    "MODELS",
    "BackboneChoice",
    "Detections",
    "Detector",
    "DetectorConfig",
    "MaskPatch",
    "NamedModel",
    "ObjectSizes",
    "Target",
    "Weights",
    "find_model",
    "find_weights",
]

# Plain data that has a `name` and `build`s a detector. Stored configs have a tag for their type.
DetectorConfig: TypeAlias = RCNNConfig | YOLOConfig


@dataclass(frozen=True)
class NamedModel:
    name: str
    family: Literal["rcnn", "yolo"]
    masks: bool = False  # whether it trains on masks and predicts them


MODELS = {
    model.name: model
    for model in (
        NamedModel("mask-rcnn", "rcnn", masks=True),
        NamedModel("faster-rcnn", "rcnn"),
        NamedModel("yolov3", "yolo"),
    )
}


def find_model(name: str) -> NamedModel:
    require_choice("model", name, MODELS)
    return MODELS[name]
