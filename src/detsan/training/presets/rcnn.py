"""The presets of Faster R-CNN and Mask R-CNN."""

import math

from detsan.training.data.selection import Selection
from detsan.training.models.rcnn.detector import RCNNConfig, small_rcnn
from detsan.training.presets.choices import SMALL_BACKBONE, Choices, Recipe, small_schedule
from detsan.training.presets.framing import choose_framing
from detsan.training.settings import Augmentation, ImageSize, Schedule

# The small preset does a fixed amount of work, so that its result does not depend on the speed
# of the machine. Work is counted in pixels. Half precision is faster, so its budget is larger.
_SMALL_WORK = {"fp32": 120e6, "bf16": 200e6, "fp16": 200e6}
_HEAD_WORK = 30e3  # per image, for the box head and again for the mask head
_LEVEL_WORK = 0.3  # added per pixel by each FPN level after the second


def small(choices: Choices, selection: Selection) -> Recipe:
    """A recipe that takes minutes on a CPU, with the architecture fitted to the object sizes."""
    framing = choose_framing(choices.options, selection, None, short=True)
    detector = small_rcnn(framing.sizes, choices.backbone_or(SMALL_BACKBONE), masks=selection.masks)
    work_per_pixel = 1 + _LEVEL_WORK * (len(detector.strides) - 2)
    work = framing.pixels * work_per_pixel
    work += framing.samples * _HEAD_WORK * (1 + selection.masks)
    epochs = _SMALL_WORK[choices.precision] / work
    schedule = small_schedule(choices, framing, epochs, batch_size=2, base_lr=1e-3)
    augmentation = Augmentation(colour=0.15, turn=framing.sizes.are_isotropic())
    return Recipe(framing, augmentation, schedule, detector)


def full(choices: Choices, selection: Selection) -> Recipe:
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
    return Recipe(framing, Augmentation(), schedule, detector)
