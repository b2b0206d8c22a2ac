"""The image and the target of one sample of a Dataset, as the adapters find them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from detsan.detection.adapters import parse_sample
from detsan.detection.adapters.rotated import without_angles
from detsan.detection.targets import BoxFormat
from detsan.detection.targets.conversion import target_to_numpy, to_numpy
from detsan.errors import DetsanError


@dataclass(frozen=True)
class ParsedSample:
    image: Any  # as the Dataset gave it
    target: Any
    box_format: BoxFormat | None = None  # where the sample's layout shows it

    def as_numpy(self) -> tuple[Any, Any]:
        return to_numpy(self.image), target_to_numpy(self.target)


def parse(sample: Any) -> ParsedSample:
    """Raises DetsanError if the sample has no image, or nothing that could be a target."""
    found = parse_sample(sample)
    # Here five columns are rotated boxes only if the sample says so. Otherwise they are a defect.
    is_malformed = found.unpack is without_angles and found.habit is None
    batch = (found.on_host() if found.unpack and not is_malformed else None) or found
    has_image = len(batch.images) and getattr(to_numpy(batch.images[0]), "ndim", 0) in (2, 3)
    if not (has_image and batch.targets):
        raise DetsanError(
            f"a sample is {_describe(sample)}, and detsan needs an image with its boxes: "
            '(image, {"boxes": ..., "labels": ...}), (image, rows) or one dict'
        )
    box_format = batch.habit.format if batch.habit else None
    return ParsedSample(batch.images[0], batch.targets[0], box_format)


def _describe(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a dict of {', '.join(map(str, sample))}"
    if isinstance(sample, list | tuple):
        return f"({', '.join(type(part).__name__ for part in sample)})"
    return f"a {type(sample).__name__}"
