"""What a model expects of a batch."""

from dataclasses import dataclass, field

from detsan.targets.objects import BoxConvention, Classes


@dataclass(frozen=True)
class Contract:
    convention: BoxConvention = field(default_factory=BoxConvention)
    classes: Classes = field(default_factory=Classes)
    required: tuple[str, ...] = ("boxes",)  # keys that each target must have
    optional: tuple[str, ...] = ("labels", "masks", "keypoints")  # checked where present
    image_max: float | None = 1.0  # the pixel value of white; None if the model takes any range
    # torchvision takes only tensors of its own dtypes, channels first, and normalises them itself.
    torchvision: bool = False
