"""The two sides of the page: the facts and the pictures of training, and of validation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from detsan.detection.arrays import Floats
from detsan.detection.boxes import BoxConvention
from detsan.detection.images import Normalization, guess_normalization
from detsan.detection.targets import Objects, check_objects
from detsan.detection.targets.conventions import ConventionInference
from detsan.findings import Finding, Sample, counted
from detsan.pages.elements import as_elements
from detsan.pages.html import Card
from detsan.pages.picture import Picture, PlacedMask, Shapes
from detsan.pages.raster import thumbnail
from detsan.sanitizer.previews.saved import Preview, PreviewImage, PreviewObjects, load_preview
from detsan.sanitizer.runtime.settings import Settings

_USUAL_THRESHOLD = 0.5
_FLOOD = 5  # predictions per object, which would hide the pictures
_MAX_REMARKS = 3
_MANY_CLIPPED = 0.02
# Some frameworks allow the other defects, and only the run's own findings know which.
_DRAWN_IN_RED = ("box-not-finite", "box-units", "box-format", "box-degenerate", "box-outside-image")


@dataclass
class Comparison:
    """What the page shows of the batches. Each list has an item for training and validation."""

    facts: dict[str, list[str]]
    sides: list[list[Card]]
    display: str  # how values became colors
    is_rgb: bool
    has_masks: bool
    threshold: float | None  # the lowest score that is shown at first; None without predictions
    sources: list[object]  # what each side was drawn from


def compare(
    paths: Iterable[Path], findings: list[Finding], settings: Settings, earlier: Comparison | None
) -> Comparison | None:
    """Draw the best previews. A side that has not changed is taken from the `earlier` result."""
    previews = _best_of_each_phase(paths)
    if (first := previews[0] or previews[1]) is None:
        return None
    # One mapping for both sides: a mapping per side would hide a difference between them.
    normalization = guess_normalization([image.values for image in first.images])
    sides: list[list[Card]] = [[], []]
    facts: dict[str, list[str]] = {}
    sources: list[object] = [None, None]
    convention = None
    for side, preview in enumerate(previews):
        if preview is None:
            continue
        convention = _convention_of(preview, settings, convention)
        sources[side] = preview.began, preview.version, normalization, convention
        if earlier and earlier.sources[side] == sources[side]:
            cards = earlier.sides[side]
        else:
            cards = [_card(image, normalization, convention) for image in preview.images]
        for card, image in zip(cards, preview.images, strict=True):
            sides[side].append(replace(card, findings=_findings_about(image.sample, findings)))
        for name, text in _facts_of(preview, convention, normalization).items():
            facts.setdefault(name, ["", ""])[side] = text
    images = [image for preview in previews if preview for image in preview.images]
    objects = [each for image in images for each in (image.targets, image.predictions) if each]
    return Comparison(
        {name: texts for name, texts in facts.items() if any(texts)},
        sides,
        normalization.description,
        is_rgb=first.images[0].shape[0] >= 3,
        has_masks=any(each.masks is not None and each.masks.any() for each in objects),
        threshold=_threshold(images),
        sources=sources,
    )


def bundle_picture(bundle: Path) -> str | None:
    """Return the picture of an error's sample, which is seldom in the first batches."""
    for path in bundle.glob("*.png"):
        with suppress(OSError), Image.open(path) as picture:
            return thumbnail(Picture(np.asarray(picture)))
    return None


def _best_of_each_phase(paths: Iterable[Path]) -> list[Preview | None]:
    headers = {path: header for path in paths if (header := load_preview(path, with_arrays=False))}
    ranked = sorted(headers, key=lambda path: headers[path].priority, reverse=True)

    def best(is_training: bool) -> Preview | None:
        of_phase = (path for path in ranked if headers[path].is_training == is_training)
        return next(
            (each for each in map(load_preview, of_phase) if each and not each.is_dummy), None
        )

    training, validation = best(is_training=True), best(is_training=False)
    if training and not training.model and validation and validation.is_from_loader:
        training = None  # the first batch that was served turned out to be for validation
    return [training, validation]


def _convention_of(
    preview: Preview, settings: Settings, usual: BoxConvention | None
) -> BoxConvention:
    """Return what the model expects, or the settings state, or the run inferred, or what fits."""
    if preview.convention:
        return preview.convention
    inference = ConventionInference(preview.default_convention or usual)
    with np.errstate(all="ignore"):
        for targets in filter(None, (image.targets for image in preview.images)):
            inference.add(_objects(targets.boxes, targets.frame_hw, BoxConvention()))
    inferred, units = preview.inferred_convention or inference.convention, settings.box_units
    relative = units == "relative" if units else inferred.relative
    return BoxConvention(settings.box_format or inferred.format, relative)


def _objects(boxes: Floats, size_hw: Sequence[float], convention: BoxConvention) -> Objects:
    return Objects(boxes, np.zeros(len(boxes), int), np.array([size_hw], float), convention)


def _card(image: PreviewImage, normalization: Normalization, convention: BoxConvention) -> Card:
    sample, targets, found = image.sample, image.targets, image.predictions
    with np.errstate(all="ignore"):
        truth, faults = _ground_truth(image, targets, convention) if targets else (Shapes(), [])
        predictions = _shapes(image, found, found.boxes, found.frame_hw) if found else Shapes()
    remarks = [f"NaN or infinity in {counted(image.not_finite, 'value')} (magenta)"]
    remarks = remarks * bool(image.not_finite) + faults[:_MAX_REMARKS]
    if len(faults) > _MAX_REMARKS:
        remarks.append(f"and {len(faults) - _MAX_REMARKS} more")
    names = ["/".join(sample.file.split("/")[-2:])] if sample.file else []
    names += [] if sample.index is None else [f"{sample.dataset}[{sample.index}]"]
    parts = [*names[1:], f"{image.shape[2]} x {image.shape[1]}"]
    parts += [_count(targets, "object")] if targets else []
    parts += [_count(found, "prediction")] if found else []
    return Card(
        names[0] if names else str(sample),
        [as_elements(Picture(normalization.pixels(image.values), truth, predictions))],
        " · ".join(parts),
        remarks=remarks,
        tooltip=str(sample),
    )


def _ground_truth(
    image: PreviewImage, targets: PreviewObjects, convention: BoxConvention
) -> tuple[Shapes, list[str]]:
    """Return the targets with their faulty boxes highlighted, and what those faults are."""
    size_hw = frame_hw = mask_frame_hw = targets.frame_hw
    if convention.relative:
        size_hw, frame_hw = image.unpadded_hw, image.shape[1:]
        # Relative boxes allow masks of any resolution.
        mask_frame_hw = frame_hw if targets.mask_hw == image.unpadded_hw else targets.mask_hw
    objects = _objects(targets.boxes, size_hw, convention)
    faults = {
        row: defect.describe(row)
        for defect in check_objects(objects)
        if defect.rule in _DRAWN_IN_RED and defect.severity != "note"
        for row in defect.rows.tolist()
    }
    shapes = _shapes(image, targets, objects.pixels_xyxy, frame_hw, mask_frame_hw)
    tooltips = [faults.get(row, text) for row, text in enumerate(shapes.tooltips)]
    return replace(shapes, highlights=faults, tooltips=tooltips), list(
        dict.fromkeys(faults.values())
    )


def _shapes(
    image: PreviewImage,
    objects: PreviewObjects,
    boxes_xyxy: Floats,
    frame_hw: Sequence[float],
    mask_frame_hw: Sequence[float] | None = None,
) -> Shapes:
    """Scale objects to the shrunk image. A frame is the whole image's size in their own pixels."""
    size_hw = np.array(image.planes.shape[1:])

    def masks() -> Iterator[PlacedMask]:
        for packed in () if objects.masks is None else objects.masks:
            plane = np.unpackbits(packed, axis=-1).view(bool)
            height, width = size_hw / (mask_frame_hw or frame_hw) * objects.mask_step * plane.shape
            yield PlacedMask(plane, (0, 0, width, height))

    labels = [] if objects.labels is None else [f"{label:g}" for label in objects.labels]
    tooltips = [f"box [{', '.join(f'{value:.4g}' for value in box)}]" for box in objects.boxes]
    if labels:
        tooltips = [f"class {label}, {text}" for label, text in zip(labels, tooltips, strict=True)]
    boxes = boxes_xyxy * np.tile((size_hw / frame_hw)[::-1], 2)
    scores = [] if objects.scores is None else objects.scores.tolist()
    return Shapes(boxes, labels, masks(), scores=scores, tooltips=tooltips)


def _count(objects: PreviewObjects, noun: str) -> str:
    drawn = f" ({len(objects.boxes)} drawn)" if objects.count > len(objects.boxes) else ""
    return counted(objects.count, noun) + drawn


def _findings_about(sample: Sample, findings: list[Finding]) -> list[Finding]:
    if not sample.file:  # two datasets of one class share their indices
        return []
    sample = replace(sample, position=None)
    return [f for f in findings if sample in (replace(each, position=None) for each in f.samples)]


def _threshold(images: list[PreviewImage]) -> float | None:
    """Return 0.5, or less for a weak model, so that about one prediction shows per object."""
    predicted = [(image.targets, image.predictions) for image in images if image.predictions]
    scores = [found.scores for _, found in predicted if found.scores is not None]
    if not scores:
        return None
    objects = max(sum(len(targets.boxes) for targets, _ in predicted if targets), len(predicted))
    every = np.nan_to_num(np.concatenate(scores))
    percent = np.floor(100 * np.sort(every)[-objects:].min(initial=1))
    is_flood = (100 * every >= percent).sum() > _FLOOD * objects  # untrained scores are all alike
    return float(np.clip((percent + is_flood) / 100, 0, _USUAL_THRESHOLD))


def _facts_of(
    preview: Preview, convention: BoxConvention, normalization: Normalization
) -> dict[str, str]:
    images = preview.images
    ranges = np.array([image.value_range for image in images])
    clipped = normalization.clipped_share([image.values for image in images])
    return {
        "When": _when(preview),
        "Given to": preview.model or "no model: these are as the loader served them",
        "Size": _size(preview),
        "Dtype": ", ".join(dict.fromkeys(image.dtype for image in images)),
        "Values": f"{np.fmin.reduce(ranges[:, 0]):.4g} to {np.fmax.reduce(ranges[:, 1]):.4g}",
        "Channel means": _channel_means(preview),
        "Clipped": f"{clipped:.0%} of the values lie past black or white"
        if clipped > _MANY_CLIPPED
        else "",
        "Boxes": _boxes(preview, convention),
        "Predictions": "" if preview.is_training else _predictions(preview),
    }


def _when(preview: Preview) -> str:
    if preview.is_training and not preview.model:
        when = "the first batch"
    elif preview.is_training:
        when = f"from step {preview.steps:,}"
    elif preview.steps:
        when = f"after {counted(preview.steps, 'training step')}"
    else:
        when = "before any training step"
    return when if preview.rank is None else f"{when}, on rank {preview.rank}"


def _size(preview: Preview) -> str:
    shapes = np.array([image.shape for image in preview.images])
    channels, heights, widths = (
        f"{low}" if low == high else f"{low}..{high}"
        for low, high in zip(shapes.min(0), shapes.max(0), strict=True)
    )
    drawn = {"1": " channel", "2": " channels (the first is drawn)", "3": " channels"}
    return f"{widths} x {heights}, {channels}{drawn.get(channels, ' channels (3 are drawn)')}"


def _channel_means(preview: Preview) -> str:
    channels = len(preview.images[0].planes)
    alike = [image.planes for image in preview.images if len(image.planes) == channels]
    means = [[_finite_mean(plane) for plane in planes] for planes in alike]
    return ", ".join(f"{_finite_mean(column):.3g}" for column in np.transpose(means))


def _finite_mean(values: Floats) -> float:
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    return float(finite.mean(dtype=np.float64)) if finite.size else np.nan


def _predictions(preview: Preview) -> str:
    found = [image.predictions for image in preview.images if image.predictions]
    if not found:
        return "none drawn: detsan cannot decode what the model returned"
    best = [each.scores[0] for each in found if each.scores is not None and len(each.scores)]
    return f"the highest score is {max(best):.3g}" if best else "the model returned none"


def _boxes(preview: Preview, convention: BoxConvention) -> str:
    if not any(image.targets for image in preview.images):
        return "none drawn: detsan found no targets"
    basis = "as the model expects" if preview.convention else "assumed"
    text = f"{convention} ({basis})"
    if preview.targets_from != preview.model:
        text += f", taken from {preview.targets_from}"
    return text + ", and drawn without their angles" * preview.is_rotated
