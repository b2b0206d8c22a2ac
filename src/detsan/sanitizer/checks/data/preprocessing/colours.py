"""Red and blue that have changed places between training and evaluation.

Images are compared by their hues, since brightness, contrast, saturation and gray padding do not
move those.
"""

from collections.abc import Sequence

import numpy as np

from detsan.detection.targets.images import IMAGENET_MEAN, IMAGENET_STD
from detsan.detection.targets.objects import Floats
from detsan.findings import Finding, counted
from detsan.sanitizer.checks.data.preprocessing.pictures import Picture, pooled

_MIN_IMAGES = 4
_HARMONICS = np.arange(1, 4)[:, None]
_MIN_COLOUR = 0.02  # of the spread of the values: below it, an image is gray
_MIN_Z = 4.0
_MAX_LEFT = 0.4  # the share of the difference that may be left after reversing the channels
_MIN_VARIED_IMAGES, _MAX_LEFT_VARIED = 16, 0.3
_MIN_DIFFERENCE = 0.3


def compare_colours(training: Sequence[Picture], evaluation: Sequence[Picture]) -> Finding | None:
    if len(training[0].pixels) != 3:
        return None
    mean, std = _standardization(pooled(training))
    trained, given = (
        [pooled([p]) for p in side if _has_colour(p)] for side in (training, evaluation)
    )
    if min(len(trained), len(given)) < _MIN_IMAGES:
        return None
    known, as_given = (_hues([own * std + mean for own in side]) for side in (trained, given))
    # The channels may have been reversed before the standardization, or after it.
    reversals = (
        [((own * std + mean)[::-1] - mean) / std for own in given],
        [own[::-1] for own in given],
    )
    for restored in reversals:
        if _is_explained(known, as_given, _hues([own * std + mean for own in restored])):
            return Finding(
                "preprocessing-mismatch",
                "the evaluation images have their channels in the reverse order of the training "
                "images (BGR against RGB)",
                certainty="likely",
                help="Use one order on both sides. OpenCV reads BGR, and PIL reads RGB: convert "
                "with cv2.cvtColor(image, cv2.COLOR_BGR2RGB).",
                notes=(
                    f"Training: {_describe(trained)} ({counted(len(trained), 'image')}).",
                    f"Evaluation: {_describe(given)} ({counted(len(given), 'image')}).",
                    f"Reversed, the evaluation images would have {_describe(restored)}.",
                ),
                evidence={"difference": "channel order"},
            )
    return None


def _standardization(values: Floats) -> tuple[Floats | float, Floats | float]:
    """The mean and std that the values have probably been standardized with."""
    low, high = np.quantile(values, (0.01, 0.99))
    if low > -0.15 * (high - low) and not 1.2 < high < 2.7:  # 0..1 or 0..255
        return 0, 1
    if high - low > 30:  # 0..255 less the mean, as in Caffe
        return 255 * IMAGENET_MEAN, 1
    return (0.5, 0.5) if np.abs(values).max() <= 1 else (IMAGENET_MEAN, IMAGENET_STD)


def _has_colour(picture: Picture) -> bool:
    """In a gray image all channels are alike, whichever way each has been standardized."""
    values = pooled([picture])
    spread = values.std(1, keepdims=True)
    if not spread.all():
        return True
    scores = (values - values.mean(1, keepdims=True)) / spread
    return bool(scores.std(0).mean() > _MIN_COLOUR or spread.max() > 1.2 * spread.min())


def _hues(images: Sequence[Floats]) -> Floats:
    """(N, 6): the first Fourier terms of each image's histogram of hues, weighted by chroma."""
    rows = []
    for red, green, blue in images:
        colour = green - (red + blue) / 2 + 1j * (red - blue) * 3**0.5 / 2
        chroma = np.abs(colour)
        terms = np.exp(1j * _HARMONICS * np.angle(colour)) @ chroma / (chroma.sum() or 1)
        rows.append([*terms.real, *terms.imag])
    return np.array(rows)


def _is_explained(known: Floats, as_given: Floats, restored: Floats) -> bool:
    """Whether the hues differ by more than chance, and reversing removes most of that."""
    difference = as_given.mean(0) - known.mean(0)
    size = np.linalg.norm(difference)
    left = np.linalg.norm(restored.mean(0) - known.mean(0))
    if size < _MIN_DIFFERENCE or left > _MAX_LEFT * size:
        return False
    # Images that are more alike than the training images, such as a video's, count as fewer.
    likeness = restored.var(0).sum() / (known.var(0).sum() or 1)
    count = max(1, len(as_given) * min(1, 1.5 * likeness))
    spread = max((own @ difference / size).std(ddof=1) for own in (known, as_given))
    # Among varied photos, a few with a blue cast look like reversed ones.
    if size < _MIN_Z * spread and (
        len(as_given) < _MIN_VARIED_IMAGES or left > _MAX_LEFT_VARIED * size
    ):
        return False
    return bool(size > _MIN_Z * spread * (1 / count + 1 / len(known)) ** 0.5)


def _describe(images: Sequence[Floats]) -> str:
    means = np.mean([own.mean(1) for own in images], axis=0)
    return "channel means " + ", ".join(f"{mean:.3g}" for mean in means)
