"""What the target rules read and return: objects as columns, a model's contract, and defects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import BoxConvention, to_xyxy
from detsan.findings import RULES, Certainty, Finding, Severity
from detsan.findings.wording import numbers


@dataclass(frozen=True)
class Classes:
    """Labels run from 0 to `count` - 1. With `background`, no object may have label 0."""

    count: int | None = None
    background: bool = False


@dataclass(frozen=True)
class MaskSummaries:
    """What the rules need to know about each object's mask. A row of NaN means no mask."""

    extent_xyxy: Floats  # (N, 4) in pixels, far edges exclusive; all zero for an empty mask
    value_range: Floats | None = None  # (N, 2) lowest and highest value; None where surely binary
    fractional: Flags | None = None  # (N,) whether any value is not a whole number


@dataclass(frozen=True)
class Objects:
    """Objects as they were given, bad values included."""

    boxes: Floats  # (N, 4) in `convention`
    image: Integers  # (N,) rows of `image_size_hw`
    image_size_hw: Floats  # (M, 2); NaN where the size is not known
    convention: BoxConvention = field(default_factory=BoxConvention)
    labels: Integers | None = None  # (N,)
    masks: MaskSummaries | None = None
    keypoints: Floats | None = None  # (N, K, 2 or 3): x and y in the boxes' units, visibility

    @cached_property
    def canvas_xyxy(self) -> Floats:
        """(N, 4): the width, height, width and height of each object's image."""
        return self.image_size_hw[:, [1, 0, 1, 0]][self.image]

    @cached_property
    def corners(self) -> Floats:
        """(N, 4) xyxy, in the boxes' own units."""
        return to_xyxy(self.boxes, self.convention.format)

    @cached_property
    def pixels_xyxy(self) -> Floats:
        return self.in_pixels(self.corners)

    def images_of(self, rows: Any) -> list[int]:
        """Return the images of the objects that `rows` selects, each once and in order."""
        return sorted(set(self.image[rows].tolist()))

    def name_box(self, row: int) -> str:
        return f"box {numbers(self.boxes[row])}"

    def in_pixels(self, corners: Floats) -> Floats:
        return corners * self.canvas_xyxy if self.convention.relative else corners


@dataclass(frozen=True)
class Contract:
    """What a model expects of a batch."""

    convention: BoxConvention = field(default_factory=BoxConvention)
    classes: Classes = field(default_factory=Classes)
    required: tuple[str, ...] = ("boxes",)  # keys that each target must have
    optional: tuple[str, ...] = ("labels", "masks", "keypoints")  # checked where present
    image_max: float | None = 1.0  # the pixel value of white; None if the model takes any range
    # torchvision takes only tensors of its own dtypes, channels first, and normalizes them itself.
    torchvision: bool = False
    # The labels of an image with no boxes may be a table of up to this many rows, such as (0, 1).
    # None if the model needs the shape (N,) for them too.
    background_label_rows: int | None = 0


@dataclass(frozen=True)
class Defect:
    """A rule and the rows that break it. Depending on the rule, rows are objects or images."""

    rule: str
    rows: Integers
    describe: Callable[[int], str]  # the message for one row; lazy, as there may be a million
    severity: Severity | None = None  # in a live run; None means the rule's default
    certainty: Certainty = "proven"
    why: str = ""
    help: str = ""

    def finding(self, row: int, **fields: Any) -> Finding:
        """Return the finding for one row. The caller adds the place and the sample."""
        defaults: dict[str, Any] = {
            "severity": self.severity or RULES[self.rule].severity,
            "certainty": self.certainty,
            "why": self.why,
            "help": self.help,
        }
        return Finding(self.rule, self.describe(row), **(defaults | fields))
