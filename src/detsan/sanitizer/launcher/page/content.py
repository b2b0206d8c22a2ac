"""The two sides of the page: the facts and the pictures of training, and of validation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from detsan.detection.targets import BoxConvention, Objects, check_objects
from detsan.detection.targets.inference import ConventionInference
from detsan.findings import Finding, Sample, counted
from detsan.pages.drawing import Canvas
from detsan.pages.drawing.arrays import Normalization, guess_normalization
from detsan.sanitizer.launcher.page.facts import Fact, list_facts
from detsan.sanitizer.launcher.page.overlays import Box, Mask, place_boxes, place_masks
from detsan.sanitizer.runtime.previews import Annotations, Preview, PreviewImage, load_preview
from detsan.sanitizer.runtime.settings import Settings

_SIDE = 800
_USUAL_THRESHOLD = 0.5
_FLOOD = 5  # predictions per object, which would hide the pictures
_MAX_REMARKS = 3
# Some frameworks allow the other defects, and only the run's own findings know which.
_DRAWN_IN_RED = ("box-not-finite", "box-units", "box-format", "box-degenerate", "box-outside-image")


@dataclass
class Card:
    sample: Sample
    picture: str
    aspect: float
    caption: str
    findings: list[Finding]
    remarks: list[str] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)


@dataclass
class Comparison:
    facts: list[Fact]
    sides: list[list[Card]]  # training and validation; one may be empty
    display: str  # how values became colours
    is_rgb: bool
    threshold: float | None  # the lowest score that is shown at first; None without predictions


def compare(
    paths: Iterable[Path], findings: list[Finding], settings: Settings
) -> Comparison | None:
    previews = _best_of_each_phase(paths)
    if (first := previews[0] or previews[1]) is None:
        return None
    # One mapping for both sides: each side's own would hide a difference between them.
    normalization = guess_normalization([image.values for image in first.images])
    conventions: list[BoxConvention | None] = []
    for preview in previews:
        usual = conventions[0] if conventions else None
        conventions.append(_convention_of(preview, settings, usual) if preview else None)
    sides = [
        [_card(image, normalization, convention, findings) for image in preview.images]
        if preview and convention
        else []
        for preview, convention in zip(previews, conventions, strict=True)
    ]
    return Comparison(
        list_facts(previews, conventions, normalization),
        sides,
        normalization.description,
        is_rgb=first.images[0].shape[0] >= 3,
        threshold=_threshold([image for each in previews if each for image in each.images]),
    )


def bundle_picture(finding: Finding) -> str | None:
    """The faulty sample of an error, which is seldom in the first batches."""
    for path in Path(finding.saved).glob("*.png") if finding.saved else ():
        with suppress(OSError), Image.open(path) as picture:
            return Canvas(np.asarray(picture)).draw()
    return None


def _best_of_each_phase(paths: Iterable[Path]) -> list[Preview | None]:
    best: dict[bool, Preview] = {}
    for preview in filter(None, map(load_preview, paths)):
        if not preview.is_dummy and preview.merit >= best.get(preview.is_training, preview).merit:
            best[preview.is_training] = preview
    training, validation = best.get(True), best.get(False)
    if training and not training.model and validation and validation.is_from_loader:
        training = None  # the first batch that was served turned out to be for validation
    return [training, validation]


def _convention_of(
    preview: Preview, settings: Settings, usual: BoxConvention | None
) -> BoxConvention:
    """What the model expects, or else what the settings state, or else what fits the images."""
    if preview.convention:
        return preview.convention
    inference = ConventionInference(preview.habit or usual)
    with np.errstate(all="ignore"):
        for own in filter(None, (image.targets for image in preview.images)):
            inference.add(_objects(own, own.frame_hw, BoxConvention()))
    inferred, units = inference.convention, settings.box_units
    relative = units == "relative" if units else inferred.relative
    return BoxConvention(settings.box_format or inferred.format, relative)


def _objects(own: Annotations, size_hw: Sequence[float], convention: BoxConvention) -> Objects:
    return Objects(own.boxes, np.zeros(len(own.boxes), int), np.array([size_hw], float), convention)


def _card(
    image: PreviewImage,
    normalization: Normalization,
    convention: BoxConvention,
    findings: list[Finding],
) -> Card:
    height, width = image.shape[1:]
    parts = [f"{width} x {height}"]
    parts += [_count(image.targets, "object")] if image.targets else []
    parts += [_count(image.predictions, "prediction")] if image.predictions else []
    card = Card(
        image.sample,
        Canvas(normalization.pixels(image.values), _SIDE).draw(),
        width / height,
        " · ".join(parts),
        [f for f in findings if any(_is_same(image.sample, sample) for sample in f.samples)],
    )
    if image.not_finite:
        card.remarks.append(f"NaN or infinity in {counted(image.not_finite, 'value')} (magenta)")
    with np.errstate(all="ignore"):
        if own := image.predictions:  # first, so that they cover no target
            card.boxes += place_boxes(own, own.boxes / np.tile(own.frame_hw[::-1], 2), {})
            card.masks += place_masks(own, own.frame_hw)
        if image.targets:
            _add_targets(card, image, image.targets, convention)
    return card


def _add_targets(
    card: Card, image: PreviewImage, own: Annotations, convention: BoxConvention
) -> None:
    size_hw, frame_hw, mask_frame_hw = own.frame_hw, own.frame_hw, own.frame_hw
    if convention.relative:
        size_hw, frame_hw = image.unpadded_hw, image.shape[1:]
        # Relative boxes allow masks of any resolution.
        mask_frame_hw = frame_hw if own.mask_hw == image.unpadded_hw else own.mask_hw
    objects = _objects(own, size_hw, convention)
    faults = {
        row: defect.describe(row)
        for defect in check_objects(objects)
        if defect.rule in _DRAWN_IN_RED and defect.severity != "note"
        for row in defect.rows.tolist()
    }
    remarks = list(dict.fromkeys(faults.values()))
    card.remarks += remarks[:_MAX_REMARKS]
    if len(remarks) > _MAX_REMARKS:
        card.remarks.append(f"and {len(remarks) - _MAX_REMARKS} more")
    card.boxes += place_boxes(own, objects.pixels_xyxy / np.tile(frame_hw[::-1], 2), faults)
    if own.masks is not None:
        card.masks += place_masks(own, mask_frame_hw)


def _count(own: Annotations, noun: str) -> str:
    drawn = f" ({len(own.boxes)} drawn)" if own.count > len(own.boxes) else ""
    return counted(own.count, noun) + drawn


def _is_same(one: Sample, other: Sample) -> bool:
    """Two datasets of one class share their indices, so only a file identifies a sample."""
    return bool(one.file) and replace(one, position=None) == replace(other, position=None)


def _threshold(images: list[PreviewImage]) -> float | None:
    """0.5, or less for a weak model, so that there are about as many predictions as objects."""
    predicted = [(image.targets, image.predictions) for image in images if image.predictions]
    scores = [own.scores for _, own in predicted if own.scores is not None]
    if not scores:
        return None
    objects = max(sum(len(own.boxes) for own, _ in predicted if own), len(predicted))
    every = np.nan_to_num(np.concatenate(scores))
    percent = np.floor(100 * np.sort(every)[-objects:].min(initial=1))
    is_flood = (100 * every >= percent).sum() > _FLOOD * objects  # untrained scores are all alike
    return float(np.clip((percent + is_flood) / 100, 0, _USUAL_THRESHOLD))
