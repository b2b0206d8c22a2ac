"""Pixel values that differ between training and evaluation: in normalization, or channel order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detsan.detection.arrays import Floats
from detsan.detection.images import IMAGENET, SYMMETRIC, guess_normalization
from detsan.findings import Finding, counted
from detsan.sanitizer.checks.preprocessing.images import SampledImage, pooled

_QUANTILES = np.linspace(0.002, 0.998, 51)
_OVERSHOOT = 0.15  # of a range, and twice that upwards: noise and jitter may not be clamped
_FAR_OVERSHOOT = 0.25
_MAX_DISTANCE = 0.6  # after the step, as a share of the values' range
_MIN_DISTANCE = 0.02
_MIN_GAIN = 3  # the step must bring the two sides this many times closer
_OTHER_MAGNITUDE = 15
_MIN_IMAGES_TO_FIT = 4
_MIN_FILL = 0.015
_ROUNDING = 0.02
_FOG_FLOOR, _FOG_SPAN = 0.05, 0.4  # of the range
_HANDICAP = 0.05

_MIN_COLOR_IMAGES = 4
_HARMONICS = np.arange(1, 4)[:, None]
_MIN_COLOR = 0.02  # of the spread of the values: below it, an image is gray
_MIN_Z = 4.0
_MAX_LEFT = 0.4  # the share of the difference that may be left after reversing the channels
_MIN_VARIED_IMAGES, _MAX_LEFT_VARIED = 16, 0.3
_MIN_HUE_DIFFERENCE = 0.3


@dataclass(frozen=True)
class _Step:
    """Maps values between `black` and `white` to `value * scale + offset`."""

    done: str  # completes "the images were ..."
    black: float | Floats
    white: float | Floats
    scale: float | Floats
    offset: float | Floats
    helps: tuple[str, str]  # if only evaluation has this step, and if only training has it
    is_fitted: bool = False  # its constants come from the values, and so it fits more easily

    def apply(self, values: float | Floats, channels: int) -> Floats:
        """Apply the step. For other than three channels, ImageNet's constants are averaged."""
        scale, offset = (
            part if np.size(part) == channels else np.mean(part)
            for part in (self.scale, self.offset)
        )
        return np.asarray(values * scale + offset)


_DIVIDE = "Divide the evaluation images by 255, as in training."
_DIVIDED_TWICE = "Remove one division by 255 from the {} images. ToTensor already divides."
_NORMALIZE = "Normalize the evaluation images with the mean and std that training uses."
_DO_NOT_NORMALIZE = "Remove Normalize from evaluation, or add it to training too."
_ON_ONE_SIDE = _DO_NOT_NORMALIZE, _NORMALIZE


def _for_each_side(remedy: str) -> tuple[str, str]:
    return remedy.format("evaluation"), remedy.format("training")


def _standardizing(name: str, mean: float | Floats, std: float | Floats) -> Iterator[_Step]:
    scale, offset = 1 / std, -mean / std
    black, white = offset, scale + offset
    yield _Step(f"standardized ({name})", 0, 1, scale, offset, _ON_ONE_SIDE)
    helps = _for_each_side("Normalize the {} images only once.")
    yield _Step(f"standardized twice ({name})", black, white, scale, offset, helps)
    helps = _DO_NOT_NORMALIZE, f"{_DIVIDE} {_NORMALIZE}"
    yield _Step(f"divided by 255 and standardized ({name})", 0, 255, scale / 255, offset, helps)
    helps = _for_each_side("Divide the {} images by 255 before Normalize.")
    yield _Step("standardized while still in 0..255", black, white, 255, -254 * offset, helps)
    done = "divided by 255 twice before they were standardized"
    yield _Step(done, black, white, 1 / 255, offset * 254 / 255, _for_each_side(_DIVIDED_TWICE))


_STEPS = (
    _Step("divided by 255", 0, 255, 1 / 255, 0, ("Divide by 255 in training too.", _DIVIDE)),
    _Step("divided by 255 twice", 0, 1, 1 / 255, 0, _for_each_side(_DIVIDED_TWICE)),
    *_standardizing("about ImageNet's mean and std", *IMAGENET.columns),
    *_standardizing("mean 0.5 and std 0.5", *SYMMETRIC.columns),
    _Step("centered on ImageNet's mean", 0, 255, 1, -255 * IMAGENET.columns[0], _ON_ONE_SIDE),
)


def compare_values(
    training: Sequence[SampledImage], evaluation: Sequence[SampledImage]
) -> Finding | None:
    """Find a normalization step that only one side has had."""
    sides = {"training": pooled(training), "evaluation": pooled(evaluation)}
    explanations = [
        (distance, step, having, lacking)
        for having, lacking in (("evaluation", "training"), ("training", "evaluation"))
        for distance, step in _steps_between(sides[lacking], sides[having])
        if not step.is_fitted or min(len(training), len(evaluation)) >= _MIN_IMAGES_TO_FIT
        # Only augmentation gives values below black.
        if lacking == "training"
        or sides[lacking].min() > np.min(step.black) - _ROUNDING * np.ptp(sides[lacking])
    ]
    if not explanations:
        return None
    _, step, having, lacking = min(explanations, key=lambda explanation: explanation[0])
    changed = step.apply(sides[lacking], len(sides[lacking]))
    return Finding(
        "preprocessing-mismatch",
        f"the {having} images were {step.done}, and the {lacking} images were not",
        certainty="likely",
        help=step.helps[having == "training"],
        notes=(
            f"Training: {_describe(sides['training'])} ({counted(len(training), 'image')}).",
            f"Evaluation: {_describe(sides['evaluation'])} ({counted(len(evaluation), 'image')}).",
            f"With that step, the {lacking} images would have {_describe(changed)}.",
        ),
        evidence={"difference": "values", "step": step.done, "only_in": having},
    )


def _steps_between(before: Floats, after: Floats) -> list[tuple[float, _Step]]:
    """Return the steps that turn one side into the other, each with the distance that it leaves."""
    source, target = _quantiles(before), _quantiles(after)
    limit = min(_MAX_DISTANCE, _distance(source, target) / _MIN_GAIN)
    if limit < _MIN_DISTANCE:
        return []
    found = []
    for step in (*_STEPS, *_fitted_standardizing(before, source)):
        if _may_lie_between(step, source, target, len(before)):
            distance = _distance(_quantiles(step.apply(before, len(before))), target)
            if distance < limit:
                found.append((distance + _HANDICAP * step.is_fitted, step))
    return found


def _fitted_standardizing(values: Floats, quantiles: Floats) -> Iterator[_Step]:
    """Yield the step for a mean and a std that were measured on the dataset."""
    mean, std = values.mean(1, keepdims=True), values.std(1, keepdims=True)
    if std.all():
        white = 255 if quantiles[-1] > _OTHER_MAGNITUDE else 1
        done = "standardized (about the data's own mean and std)"
        yield _Step(done, 0, white, 1 / std, -mean / std, _ON_ONE_SIDE, is_fitted=True)


def _may_lie_between(step: _Step, source: Floats, target: Floats, channels: int) -> bool:
    before = step.black, step.white
    after = step.apply(step.black, channels), step.apply(step.white, channels)
    if not (_lies_in(source, *before) and _lies_in(target, *after)):
        return False
    shares = (source - np.min(step.black)) / np.mean(step.white - step.black)
    if np.ptp(shares) < _MIN_FILL:  # 0..1 lies in 0..255 too
        return False
    if np.mean(step.scale) < 1 / _OTHER_MAGNITUDE:
        return True
    # One side may only be darker, or of lower contrast.
    is_foggy = (
        shares[0] > _FOG_FLOOR
        and np.ptp(shares) < _FOG_SPAN
        and np.ptp(target) < _OTHER_MAGNITUDE * np.ptp(source)
    )
    return not (is_foggy or _lies_in(target, *before, _FAR_OVERSHOOT))


def _lies_in(
    quantiles: Floats, black: float | Floats, white: float | Floats, overshoot: float = _OVERSHOOT
) -> bool:
    lowest, highest = np.min(black), np.max(white)
    margin = overshoot * min(highest - lowest, np.ptp(quantiles))
    return bool(lowest - margin <= quantiles[0] and quantiles[-1] <= highest + 2 * margin)


def _quantiles(values: Floats) -> Floats:
    return np.asarray(np.quantile(values, _QUANTILES))


def _distance(one: Floats, other: Floats) -> float:
    """Return the earth mover's distance between quantiles, in units of the narrower range."""
    narrower = min(np.ptp(one), np.ptp(other))
    return float(np.abs(one - other).mean() / narrower) if narrower else 0.0


def _describe(values: Floats) -> str:
    return (
        f"values from {values.min():.3g} to {values.max():.3g}, "
        f"mean {values.mean():.3g}, std {values.std():.3g}"
    )


def compare_colors(
    training: Sequence[SampledImage], evaluation: Sequence[SampledImage]
) -> Finding | None:
    """Find red and blue that have changed places.

    Hues are compared, since brightness, contrast, saturation and gray padding do not move those.
    """
    if len(training[0].pixels) != 3:
        return None
    mean, std = guess_normalization([np.moveaxis(p.content, 0, -1) for p in training]).columns
    trained, given = (
        [pooled([p]) for p in side if _has_color(p)] for side in (training, evaluation)
    )
    if min(len(trained), len(given)) < _MIN_COLOR_IMAGES:
        return None
    known, as_given = (_hues([values * std + mean for values in side]) for side in (trained, given))
    # The channels may have been reversed before the standardization, or after it.
    reversals = (
        [((values * std + mean)[::-1] - mean) / std for values in given],
        [values[::-1] for values in given],
    )
    for restored in reversals:
        if _is_explained(known, as_given, _hues([values * std + mean for values in restored])):
            return Finding(
                "preprocessing-mismatch",
                "the evaluation images have their channels in the reverse order of the training "
                "images (BGR against RGB)",
                certainty="likely",
                help="Use one order on both sides. OpenCV reads BGR, and PIL reads RGB: convert "
                "with cv2.cvtColor(image, cv2.COLOR_BGR2RGB).",
                notes=(
                    f"Training: {_describe_means(trained)} ({counted(len(trained), 'image')}).",
                    f"Evaluation: {_describe_means(given)} ({counted(len(given), 'image')}).",
                    f"Reversed, the evaluation images would have {_describe_means(restored)}.",
                ),
                evidence={"difference": "channel order"},
            )
    return None


def _has_color(image: SampledImage) -> bool:
    """Whether the channels differ by more than how each of them was standardized."""
    values = pooled([image])
    spread = values.std(1, keepdims=True)
    if not spread.all():
        return True
    scores = (values - values.mean(1, keepdims=True)) / spread
    return bool(scores.std(0).mean() > _MIN_COLOR or spread.max() > 1.2 * spread.min())


def _hues(images: Sequence[Floats]) -> Floats:
    """Return the (N, 6) first Fourier terms of each image's hues, weighted by chroma."""
    rows = []
    for red, green, blue in images:
        color = green - (red + blue) / 2 + 1j * (red - blue) * 3**0.5 / 2
        chroma = np.abs(color)
        terms = np.exp(1j * _HARMONICS * np.angle(color)) @ chroma / (chroma.sum() or 1)
        rows.append([*terms.real, *terms.imag])
    return np.array(rows)


def _is_explained(known: Floats, as_given: Floats, restored: Floats) -> bool:
    """Whether the hues differ by more than chance, and reversing removes most of that."""
    difference = as_given.mean(0) - known.mean(0)
    size = np.linalg.norm(difference)
    left = np.linalg.norm(restored.mean(0) - known.mean(0))
    if size < _MIN_HUE_DIFFERENCE or left > _MAX_LEFT * size:
        return False
    # Images that are more alike than the training images, such as a video's, count as fewer.
    likeness = restored.var(0).sum() / (known.var(0).sum() or 1)
    count = max(1, len(as_given) * min(1, 1.5 * likeness))
    spread = max((values @ difference / size).std(ddof=1) for values in (known, as_given))
    # Among varied photos, a few with a blue cast look like reversed ones.
    if size < _MIN_Z * spread and (
        len(as_given) < _MIN_VARIED_IMAGES or left > _MAX_LEFT_VARIED * size
    ):
        return False
    return bool(size > _MIN_Z * spread * (1 / count + 1 / len(known)) ** 0.5)


def _describe_means(images: Sequence[Floats]) -> str:
    means = np.mean([values.mean(1) for values in images], axis=0)
    return "channel means " + ", ".join(f"{mean:.3g}" for mean in means)
