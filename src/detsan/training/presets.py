"""Turning a model name, a preset and the data into run settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from detsan.datasets import PixelConversion
from detsan.datasets.text import read_text
from detsan.detection.scoring.limits import COCO_LIMIT
from detsan.errors import DetsanError
from detsan.training.data.framing import Framing, choose_framing, describe_images
from detsan.training.data.selection import Selection
from detsan.training.devices import fastest_precision
from detsan.training.finetuning import for_classes, read_earlier_run
from detsan.training.models import (
    HUB,
    MODELS,
    BackboneChoice,
    DetectorConfig,
    NamedModel,
    ObjectSizes,
    Weights,
    find_model,
    find_weights,
)
from detsan.training.models.darknet.cfg import LAYOUTS, parse
from detsan.training.models.darknet.network import DARKNET_NORM_EPS, OPENCV_NORM_EPS
from detsan.training.models.detector import detections_for
from detsan.training.models.rcnn.detector import RCNNConfig, small_rcnn
from detsan.training.models.yolo.detector import DarknetConfig, TimmConfig, YOLOConfig, fit_anchors
from detsan.training.models.yolo.head import Scale
from detsan.training.models.yolo.loss import LossConfig
from detsan.training.options import Options, Precision
from detsan.training.settings import Augmentation, ImageSize, RunCategory, RunSettings, Schedule
from detsan.training.splits import EarlierRun

_SMALL_BACKBONE = "resnet18.a1_in1k"

_SMALL_MAX_EPOCHS = 40
_SMALL_VALIDATIONS, _SMALL_TILED_VALIDATIONS = 3, 2
_TILED_WORK_SHARE = 0.5  # validating every tile of large images takes the rest

# The small presets do a fixed amount of work, so that their results do not depend on the speed
# of the machine. Work is counted in pixels.
_RCNN_WORK = 200e6
_HEAD_WORK = 30e3  # per image, for the box head and again for the mask head
_LEVEL_WORK = 0.3  # added per pixel by each FPN level after the second

_YOLO_WORK = 120e6
_SMALL_WIDTHS = {4: 32, 8: 48, 16: 96, 32: 128}  # by stride
# This converges much faster than Darknet's loss, and does not change the network or its files.
_FAST_LOSS = LossConfig("diou", shared_anchor_iou=0.4, spared_iou=None, graded_objectness=True)

_PUBLISHED_SIDE = 416
_PUBLISHED_SIDES = tuple(range(320, 609, 32))

_DEPTH_SAMPLES = 100


@dataclass(frozen=True)
class Choices:
    """The options, and the values derived from them. The preset fills in those that are None."""

    options: Options
    model: NamedModel
    preset: str
    precision: Precision
    ranks: int
    backbone_weights: Weights
    start: Path | None  # a run or a checkpoint to fine-tune
    earlier_run: EarlierRun | None  # if detsan wrote it

    @classmethod
    def of(cls, options: Options, ranks: int = 1, *, resuming: bool = False) -> "Choices":
        """Resolve the options. A resumed run does not need the weight files it started from."""
        start = Path(options.weights) if options.weights and not resuming else None
        run = read_earlier_run(start) if start else None
        earlier = run.settings if run else None
        name = options.model or (earlier and earlier.model)
        if not name:
            raise DetsanError(f"choose a model to train: --model {'|'.join(MODELS)}")
        if earlier and earlier.model != name:
            raise DetsanError(f"{start} holds a {earlier.model}, not a {name}")
        model = find_model(name)
        if options.cfg and (options.backbone or model.family != "yolo"):
            raise DetsanError(
                "--cfg defines a whole network: it needs --model yolov3, and no --backbone"
            )
        # Weights without detsan settings are torchvision's, which fit only the full preset.
        preset = options.preset or (earlier.preset if earlier else "full" if start else "small")
        weights = None if resuming else find_weights(options.backbone_weights or HUB)
        precision = options.precision or fastest_precision()
        return cls(options, model, preset, precision, ranks, weights, start, run)

    @property
    def earlier(self) -> RunSettings | None:
        """The settings of the run that is fine-tuned."""
        return self.earlier_run.settings if self.earlier_run else None

    @property
    def seed(self) -> int:
        return self.options.seed or 0

    @property
    def pixels(self) -> PixelConversion:
        """How a new run reads images. Fine-tuning keeps the channels of the earlier run."""
        inherited = self.earlier.pixels.channels if self.earlier else None
        return PixelConversion(channels=self.options.channels or inherited)

    def images_per_step(self, default_batch_size: int) -> int:
        """Count the images per optimizer step, over all ranks and accumulated batches."""
        batch_size = self.options.batch_size or default_batch_size
        return batch_size * self.ranks * (self.options.accumulate or 1)

    def backbone_or(self, default: str) -> BackboneChoice:
        is_pretrained = self.backbone_weights is not None
        return BackboneChoice(self.options.backbone or default, is_pretrained)


class _Recipe(NamedTuple):
    framing: Framing
    augmentation: Augmentation
    schedule: Schedule
    detector: DetectorConfig


def _small_schedule(
    choices: Choices, framing: Framing, budget_epochs: float, batch_size: int, base_lr: float
) -> Schedule:
    """Build an AdamW schedule. `base_lr` suits `batch_size`, and is scaled to the user's."""
    budget_epochs *= _TILED_WORK_SHARE if framing.tiling else 1
    epochs = choices.options.epochs or min(max(round(budget_epochs), 1), _SMALL_MAX_EPOCHS)
    images = choices.images_per_step(batch_size)
    steps = epochs * math.ceil(framing.samples / images)
    validations = _SMALL_TILED_VALIDATIONS if framing.tiling else _SMALL_VALIDATIONS
    return Schedule(
        epochs,
        choices.options.batch_size or batch_size,
        "adamw",
        learning_rate=base_lr * math.sqrt(images / batch_size),
        weight_decay=0.05,
        warmup_steps=min(30, steps // 4),
        pretrained_rate_share=0.5,
        max_gradient_norm=10.0,
        validate_every=math.ceil(epochs / validations),
    )


def _small_rcnn_recipe(choices: Choices, selection: Selection) -> _Recipe:
    """A recipe that takes minutes on a CPU, with the architecture fitted to the object sizes."""
    framing = choose_framing(choices.options, selection, None, short=True)
    detector = small_rcnn(
        framing.sizes, choices.backbone_or(_SMALL_BACKBONE), masks=selection.masks
    )
    work_per_pixel = 1 + _LEVEL_WORK * (len(detector.strides) - 2)
    work = framing.pixels * work_per_pixel
    work += framing.samples * _HEAD_WORK * (1 + selection.masks)
    epochs = _RCNN_WORK / work
    schedule = _small_schedule(choices, framing, epochs, batch_size=2, base_lr=1e-3)
    augmentation = Augmentation(colour=0.15, turn=framing.sizes.are_isotropic())
    return _Recipe(framing, augmentation, schedule, detector)


def _full_rcnn_recipe(choices: Choices, selection: Selection) -> _Recipe:
    """torchvision's COCO recipe. Its learning rate, for 16 images per step, is scaled linearly."""
    framing = choose_framing(choices.options, selection, ImageSize(800, 1333), short=False)
    images = choices.images_per_step(2)
    schedule = Schedule(
        choices.options.epochs or 26,
        choices.options.batch_size or 2,
        "sgd",
        learning_rate=0.02 * images / 16,
        weight_decay=1e-4,
        warmup_steps=min(1000, math.ceil(framing.samples / images)),
        drops=(16 / 26, 22 / 26),
    )
    detector = RCNNConfig(choices.backbone_or("resnet50.a1_in1k"), selection.masks)
    return _Recipe(framing, Augmentation(), schedule, detector)


def _small_yolo_recipe(choices: Choices, selection: Selection) -> _Recipe:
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
        network = TimmConfig(choices.backbone_or(_SMALL_BACKBONE), scales, widths, pairs=2)
    limit = detections_for(sizes.max_per_image)
    detector = YOLOConfig(network, _FAST_LOSS, nms_iou=0.5, voting_iou=0.6, max_detections=limit)
    epochs = _YOLO_WORK / framing.pixels
    schedule = _small_schedule(choices, framing, epochs, batch_size=4, base_lr=2e-3)
    sides = tuple(round(side * zoom) for zoom in (0.85, 0.92, 1.0, 1.06, 1.12))
    return _Recipe(framing, Augmentation(0.5, 0.15, sides), schedule, detector)


def _full_yolo_recipe(choices: Choices, selection: Selection) -> _Recipe:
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
    return _Recipe(framing, augmentation, schedule, YOLOConfig(network))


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


_RECIPES = {
    ("rcnn", "small"): _small_rcnn_recipe,
    ("rcnn", "full"): _full_rcnn_recipe,
    ("yolo", "small"): _small_yolo_recipe,
    ("yolo", "full"): _full_yolo_recipe,
}


def resolve(choices: Choices, selection: Selection) -> RunSettings:
    """Apply the preset to the data, and the user's options to the result."""
    dataset, options = selection.dataset, choices.options
    recipe = _RECIPES[choices.model.family, choices.preset](choices, selection)
    detector, size, tiling = recipe.detector, recipe.framing.image_size, recipe.framing.tiling
    if earlier := choices.earlier:  # its weights fit only its own architecture
        detector = for_classes(earlier.detector, len(dataset.class_names))
    images = np.concatenate([selection.split.train, selection.split.validation])
    most = selection.most_objects(images, tiling.side if tiling else None)
    if most > COCO_LIMIT:
        detector = detector.with_room_for(most)
    overrides = {
        "accumulate": options.accumulate,
        "learning_rate": options.learning_rate,
        "warmup_steps": options.warmup_steps,
        "max_gradient_norm": options.clip,
    }
    schedule = replace(recipe.schedule, **{k: v for k, v in overrides.items() if v is not None})
    return RunSettings(
        choices.model.name,
        choices.preset,
        str(dataset.root.resolve()),
        choices.seed,
        tuple(map(RunCategory, dataset.category_ids, dataset.class_names)),
        size,
        recipe.augmentation,
        schedule,
        detector,
        ignore_masks=options.ignore_masks and str(Path(options.ignore_masks).resolve()),
        precision=choices.precision,
        ranks=choices.ranks,
        pixels=choices.pixels,
        deep_images=_has_deep_images(selection, choices.pixels),
        tiling=tiling,
        usual_image=describe_images(selection, size),
        groups_twins=True,
        options=replace(
            options, model=choices.model.name, preset=choices.preset, seed=choices.seed
        ),
    )


def _has_deep_images(selection: Selection, conversion: PixelConversion) -> bool | None:
    """Whether a sample of the training images has more than 8 bits, or None if only some do."""
    rows = selection.split.train[:: len(selection.split.train) // _DEPTH_SAMPLES + 1]
    depths = {conversion.header(selection.dataset.image_path(row)).is_deep for row in rows}
    return depths.pop() if len(depths) == 1 else None
