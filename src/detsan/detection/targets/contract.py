"""What a model expects of a batch."""

from dataclasses import dataclass, field

from detsan.detection.targets.objects import BoxConvention, Classes


@dataclass(frozen=True)
class Contract:
    convention: BoxConvention = field(default_factory=BoxConvention)
    classes: Classes = field(default_factory=Classes)
    required: tuple[str, ...] = ("boxes",)  # keys that each target must have
    optional: tuple[str, ...] = ("labels", "masks", "keypoints")  # checked where present
    image_max: float | None = 1.0  # the pixel value of white; None if the model takes any range
    # torchvision takes only tensors of its own dtypes, channels first, and normalises them itself.
    torchvision: bool = False
    # The labels of an image with no boxes may be a table of up to this many rows, such as (0, 1).
    # None if the model needs the shape (N,) for them too.
    background_label_rows: int | None = 0
