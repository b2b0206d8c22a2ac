"""The presets of YOLOv3."""

import math
from pathlib import Path

from detsan.datasets.text import read_text
from detsan.training.data.selection import Selection
from detsan.training.models import ObjectSizes
from detsan.training.models.darknet.cfg import parse
from detsan.training.models.darknet.layouts import LAYOUTS
from detsan.training.models.darknet.network import DARKNET_NORM_EPS, OPENCV_NORM_EPS
from detsan.training.models.yolo.anchors import fit_anchors
from detsan.training.models.yolo.detector import DarknetConfig, TimmConfig, YOLOConfig
from detsan.training.models.yolo.grid import Scale
from detsan.training.models.yolo.loss import LossConfig
from detsan.training.presets.choices import SMALL_BACKBONE, Choices, Recipe, small_schedule
from detsan.training.presets.framing import Framing, choose_framing
from detsan.training.settings import Augmentation, ImageSize, Schedule

_SMALL_WORK = 120e6  # pixels, on any machine
_SMALL_WIDTHS = {4: 32, 8: 48, 16: 96, 32: 128}  # by stride
# This converges much faster than Darknet's loss, and does not change the network or its files.
_FAST_LOSS = LossConfig("diou", shared_anchor_iou=0.4, spared_iou=None, graded_objectness=True)

_PUBLISHED_SIDE = 416
_PUBLISHED_SIDES = tuple(range(320, 609, 32))


def small(choices: Choices, selection: Selection) -> Recipe:
    """A recipe that takes minutes on a CPU: a narrow head, at the scales that the objects need."""
    cfg = choices.options.cfg
    framing = choose_framing(choices.options, selection, _size_in(cfg), short=True)
    sizes, side = framing.sizes, framing.image_size.longer
    network: TimmConfig | DarknetConfig
    if cfg:
        network = _darknet(cfg, choices, selection, framing)
    else:
        strides = sizes.strides()
        scales = _scales(sizes, strides)
        widths = tuple(_SMALL_WIDTHS[stride] for stride in strides)
        network = TimmConfig(choices.backbone_or(SMALL_BACKBONE), scales, widths, pairs=2)
    limit = max(100, round(1.25 * sizes.max_per_image))
    detector = YOLOConfig(network, _FAST_LOSS, nms_iou=0.5, voting_iou=0.6, max_detections=limit)
    epochs = _SMALL_WORK / framing.pixels
    schedule = small_schedule(choices, framing, epochs, batch_size=4, base_lr=2e-3)
    sides = tuple(round(side * zoom) for zoom in (0.85, 0.92, 1.0, 1.06, 1.12))
    return Recipe(framing, Augmentation(0.5, 0.15, sides), schedule, detector)


def full(choices: Choices, selection: Selection) -> Recipe:
    """Darknet's COCO recipe: 500,200 steps of 64 images, which is 273 epochs."""
    options = choices.options
    size = _size_in(options.cfg) or ImageSize(_PUBLISHED_SIDE, _PUBLISHED_SIDE)
    framing = choose_framing(options, selection, size, short=False)
    side = framing.image_size.longer
    network: TimmConfig | DarknetConfig
    if options.backbone:
        scales = _scales(framing.sizes, (8, 16, 32))
        network = TimmConfig(choices.backbone_or(options.backbone), scales)
    else:
        network = _darknet(options.cfg or "yolov3", choices, selection, framing)
    epochs, images = options.epochs or 273, choices.images_per_step(8)
    steps = epochs * math.ceil(framing.samples / images)
    schedule = Schedule(
        epochs,
        options.batch_size or 8,
        "sgd",
        learning_rate=1e-3 * images / 64,
        weight_decay=5e-4,
        warmup_steps=min(1000, steps // 4),
        drops=(0.8, 0.9),
    )
    sides = tuple(max(32, 32 * round(s * side / _PUBLISHED_SIDE / 32)) for s in _PUBLISHED_SIDES)
    augmentation = Augmentation(colour=0.4, longer_sides=sides)
    return Recipe(framing, augmentation, schedule, YOLOConfig(network))


def _size_in(cfg: str | None) -> ImageSize | None:
    """Return the input size that a .cfg file sets. A built-in network takes any."""
    if not cfg or cfg in LAYOUTS:
        return None
    net = parse(read_text(Path(cfg)), cfg)[0]
    side = max(net.count("width"), net.count("height"))
    return ImageSize(side, side)


def _darknet(cfg: str, choices: Choices, selection: Selection, framing: Framing) -> DarknetConfig:
    """Return the network of a .cfg file, or a built-in one with new anchors."""
    if cfg in LAYOUTS:
        layout, count = LAYOUTS[cfg]
        anchors = fit_anchors(framing.sizes, count)
        text = layout(len(selection.dataset.class_names), anchors, framing.image_size.longer)
    else:
        text = read_text(Path(cfg))
    is_imported = isinstance(choices.backbone_weights, Path)
    return DarknetConfig(cfg, text, DARKNET_NORM_EPS if is_imported else OPENCV_NORM_EPS)


def _scales(sizes: ObjectSizes, strides: tuple[int, ...]) -> tuple[Scale, ...]:
    anchors = fit_anchors(sizes, 3 * len(strides))
    return tuple(Scale(s, tuple(anchors[3 * n : 3 * n + 3])) for n, s in enumerate(strides))
