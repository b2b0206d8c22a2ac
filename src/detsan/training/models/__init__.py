"""The detectors, behind one interface.

config = RCNNConfig(BackboneChoice("resnet50.a1_in1k"), masks=True)  # plain data, to store
detector = config.build(class_count=3, weights=HUB)
losses = detector(images, targets)
detections = detector.eval().detect(images)
"""

from detsan.training.models.backbone import HUB, BackboneChoice, Weights, find_weights
from detsan.training.models.catalogue import MODELS, DetectorConfig, Model, find_model
from detsan.training.models.detector import (
    COCO_MAX_DETECTIONS,
    Detections,
    Detector,
    MaskPatch,
    Target,
)
from detsan.training.models.sizing import ObjectSizes

__all__ = [
    "COCO_MAX_DETECTIONS",
    "HUB",
    "MODELS",
    "BackboneChoice",
    "Detections",
    "Detector",
    "DetectorConfig",
    "MaskPatch",
    "Model",
    "ObjectSizes",
    "Target",
    "Weights",
    "find_model",
    "find_weights",
]
