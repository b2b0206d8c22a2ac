"""Images that are resized in one way for training, and in another for evaluation.

Other input sizes alone show nothing, since many trainers learn from crops or mosaics. The objects
must have changed in size, and by as much as the images.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import box_sizes, is_placeholder
from detsan.detection.targets import Objects
from detsan.detection.targets.conventions import ConventionInference
from detsan.findings import Finding, counted
from detsan.sanitizer.checks.preprocessing.images import SampledImage

_MIN_IMAGES = 4
_MIN_STRETCH = np.log(1.2)
_MIN_ZOOM = np.log(1.9)  # evaluating at up to 1.5 times the training size is a common choice
_TOLERANCE = 0.3  # between the logarithms of the objects' change and the images'
_ALONG_TOLERANCE = 0.4  # the same for the aspect ratio or the scale, as a share of its change
_MIN_Z = 3.5
_MIN_WHOLE_BOXES = 24
_EDGE = 0.005  # of a side: a box that comes this close may have been cut
_LAG = 4
_ASPECT, _SCALE = np.array([1, -1]), np.array([0.5, 0.5])  # weights of log width and log height


@dataclass(frozen=True)
class _Side:
    """Logarithms of widths and heights in pixels, with one row per image."""

    images: Floats  # without padding
    objects: Floats
    is_padded: bool

    @classmethod
    def of(cls, sized: Sequence[tuple[SampledImage, Floats]]) -> "_Side":
        images = np.log([_content_wh(image) for image, _ in sized])
        padded = [image.content_share_hw.min() < 0.95 for image, _ in sized]
        return cls(images, np.array([size for _, size in sized]), bool(np.mean(padded) > 0.5))

    def describe(self, what: str) -> str:
        images, objects = (
            "{:.0f}x{:.0f}".format(*np.exp(logs.mean(0))) for logs in (self.images, self.objects)
        )
        padding = " without their padding" * self.is_padded
        count = counted(len(self.images), "image")
        return f"images of {images} pixels{padding} and {what} of {objects}, on average ({count})"


def compare_geometry(
    training: Sequence[SampledImage], evaluation: Sequence[SampledImage], is_final: bool
) -> Finding | None:
    """Find another aspect ratio or scale.

    The scale is judged only with `is_final`, since training may yet move to larger images.
    """
    if any(image.size_hw is None for image in (*training, *evaluation)):
        return None
    # A script that changes the size of a training image after loading it may be cropping it.
    whole = [p for p in training if p.boxes and p.boxes.image_hw == p.given_hw]
    boxes = _relative_corners(whole)
    sizes, what = [_object_sizes(boxes), _object_sizes(_relative_corners(evaluation))], "boxes"
    if not sizes[1] and _are_never_cut(boxes):
        sizes, what = [_detail_sizes(training), _detail_sizes(evaluation)], "details"
    if min(map(len, sizes)) < _MIN_IMAGES:
        return None
    trained, given = map(_Side.of, sizes)
    change = given.images.mean(0) - trained.images.mean(0)
    scales, scale = trained.images @ _SCALE, np.median(given.images @ _SCALE)
    is_zoomed = is_final and np.abs(scales - scale).min() > _MIN_ZOOM
    if abs(change @ _ASPECT) > _MIN_STRETCH and _objects_follow(trained, given, _ASPECT):
        difference, message, remedy = "aspect ratio", *_stretch(trained, given, change @ _ASPECT)
    elif is_zoomed and _objects_follow(trained, given, _SCALE):
        difference, remedy = "scale", "Resize the evaluation images to the size used in training."
        zoom = np.exp(change @ _SCALE)
        message = f"the evaluation images have {zoom:.2g} times the scale of the training images"
    else:
        return None
    return Finding(
        "preprocessing-mismatch",
        message,
        certainty="likely",
        help=remedy,
        notes=(f"Training: {trained.describe(what)}.", f"Evaluation: {given.describe(what)}."),
        evidence={"difference": difference},
    )


def _stretch(trained: _Side, given: _Side, change: float) -> tuple[str, str]:
    """Return the message and the help for a change of the aspect ratio."""
    names, sides = ["training", "evaluation"], [trained, given]
    # The squashed side has no padding, or else is the nearer to a square.
    ranks = [(side.is_padded, abs(side.images @ _ASPECT).mean()) for side in sides]
    squashed = ranks.index(min(ranks))
    kept = "are letterboxed" if sides[1 - squashed].is_padded else "keep their aspect ratio"
    message = (
        f"the {names[squashed]} images are squashed and the {names[1 - squashed]} images {kept}, "
        f"so objects are {np.exp(abs(change)):.2f} times as {'wide' if change > 0 else 'tall'} "
        "in evaluation"
    )
    return (
        message,
        "Resize in one way on both sides: squash both, or keep the aspect ratio in both.",
    )


def _objects_follow(trained: _Side, given: _Side, weights: Floats) -> bool:
    """Whether the objects have changed as the images have, and by more than chance."""
    expected = given.images.mean(0) - trained.images.mean(0)
    seen = given.objects.mean(0) - trained.objects.mean(0)
    spread = max((side.objects @ weights).std(ddof=1) for side in (trained, given))
    error = spread * (1 / len(trained.objects) + 1 / len(given.objects)) ** 0.5
    return bool(
        np.abs(seen - expected).max() < _TOLERANCE
        and abs((seen - expected) @ weights) < _ALONG_TOLERANCE * abs(expected @ weights)
        and abs(seen @ weights) > _MIN_Z * error
    )


def _content_wh(image: SampledImage) -> Floats:
    assert image.size_hw is not None
    return np.asarray(image.size_hw * image.content_share_hw)[::-1]


def _relative_corners(images: Sequence[SampledImage]) -> list[tuple[SampledImage, Floats]]:
    """Return each image that has boxes, with them as xyxy in 0..1."""
    inference, found = ConventionInference(), []
    for image in images:
        if boxes := image.boxes:
            values = boxes.values[np.isfinite(boxes.values).all(1) & ~is_placeholder(boxes.values)]
            objects = Objects(values, np.zeros(len(values), int), np.array([boxes.image_hw], float))
            inference.default = boxes.default_convention
            inference.add(objects)
            found.append((image, objects))
    if inference.fit_share < 0.8:  # such as boxes in the pixels of the original image
        return []
    read = ((image, inference.applied_to(objects)) for image, objects in found)
    return [(image, objects.pixels_xyxy / objects.canvas_xyxy) for image, objects in read]


def _object_sizes(
    boxes: Sequence[tuple[SampledImage, Floats]],
) -> list[tuple[SampledImage, Floats]]:
    sized = []
    for image, corners in boxes:
        frame_wh = _content_wh(image)
        if image.boxes and image.boxes.image_hw == image.given_hw:
            frame_wh = frame_wh / image.content_share_hw[::-1]
        sizes = box_sizes(corners) * frame_wh
        if len(sizes := sizes[(sizes > 0).all(1) & _is_whole(corners)]):
            sized.append((image, np.log(sizes).mean(0)))
    return sized


def _are_never_cut(boxes: Sequence[tuple[SampledImage, Floats]]) -> bool:
    """Whether no box touches an edge, which shows that the images are no crops."""
    corners = np.concatenate([np.zeros((0, 4)), *(each for _, each in boxes)])
    return len(corners) >= _MIN_WHOLE_BOXES and bool(_is_whole(corners).all())


def _is_whole(corners: Floats) -> Flags:
    return np.asarray((np.abs(corners - 0.5) < 0.5 - _EDGE).all(1))


def _detail_sizes(images: Sequence[SampledImage]) -> list[tuple[SampledImage, Floats]]:
    """Return how far apart two pixels must be to have nothing in common, in place of box sizes."""
    sized = []
    for image in images:
        values = image.content - image.content.mean((1, 2), keepdims=True)
        if min(values.shape[1:]) > 2 * _LAG:
            reach = np.array([_reach(values), _reach(values.swapaxes(1, 2))])
            if (reach > 0).all():
                sized.append((image, np.log(reach * _content_wh(image))))
    return sized


def _reach(values: Floats) -> float:
    """Return where the covariance along the last axis would fall to 0, as a share of that axis."""
    near, far = (float((values[..., lag:] * values[..., :-lag]).mean()) for lag in (1, _LAG))
    if near <= max(far, 0):
        return 0
    return float((1 + (_LAG - 1) * near / (near - far)) / values.shape[-1])
