"""Exporting a trained network as the files that Darknet and OpenCV read."""

from collections.abc import Sequence
from pathlib import Path

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.training.models.darknet.cfg import parse, render
from detsan.training.models.darknet.network import DarknetNetwork
from detsan.training.models.darknet.weights import save_weights
from detsan.training.models.detector import Detector
from detsan.training.models.yolo.detector import YOLO, DarknetConfig


def write_darknet_files(detector: Detector, class_names: Sequence[str], stem: Path) -> list[Path]:
    """Write STEM.cfg, STEM.weights and STEM.names."""
    if not (
        isinstance(detector, YOLO) and isinstance(source := detector.config.network, DarknetConfig)
    ):
        raise DetsanError(
            "only a Darknet network has Darknet files: train yolov3 with --preset full or --cfg"
        )
    assert isinstance(detector.network, DarknetNetwork)
    sections = parse(source.text, source.name)
    sections[0].values["letter_box"] = "1"  # otherwise Darknet would stretch the images
    for section in sections:
        if section.kind == "yolo":
            section.values.setdefault("thresh", "0")  # OpenCV would zero the scores below 0.2
    cfg, weights, names = (stem.with_name(f"{stem.name}.{s}") for s in ("cfg", "weights", "names"))
    write_atomically(cfg, render(sections))  # first, since a later export knows the others by it
    save_weights(detector.network, weights)
    write_atomically(names, "".join(f"{' '.join(name.split())}\n" for name in class_names))
    return [cfg, weights, names]
