"""The interface of an adapter, and the batch that it returns."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from detsan.detection.targets import BoxConvention, BoxFormat, Classes
from detsan.detection.targets.contract import Contract
from detsan.detection.targets.conversion import to_numpy
from detsan.findings import Severity

Target = Mapping[str, Any]  # "boxes", and any of "labels", "masks" and "keypoints"
Overrides = Mapping[str, Severity | None]  # by rule; None if the rule does not apply

# Unlike torchvision, most frameworks train on past these defects. They match boxes without a grid,
# their crops may empty a mask, and their mixups may lay an image over itself.
LENIENT: Overrides = {
    "box-degenerate": "warning",
    "target-count-mismatch": "warning",
    "mask-empty": "note",
    "box-center-on-edge": None,
    "box-duplicate": None,
}


@dataclass(frozen=True)
class DetectionBatch:
    """The images of a batch, and one target dict per image. Arrays may be on any device.

    A target has "boxes" (N, 4), and any of "labels" (N,), "masks" (N, H, W) and "keypoints"
    (N, K, 3). Unless you `declare` the conventions, detsan infers them from the first batches.
    """

    images: Sequence[Any] = ()  # empty if the call gets none, as with a criterion
    targets: Sequence[Target] = ()
    contract: Contract | None = None  # what the model is known to expect
    habit: BoxConvention | None = None  # what most trainers with this layout expect
    predictions: Any = None  # the predicted boxes, where a criterion gets them with the targets
    # If the call has predicted boxes that come from a sigmoid: the severity of targets in pixels.
    if_in_pixels: Severity | None = None
    num_classes: int | None = None  # if the call shows it
    severity_overrides: Overrides = field(default_factory=dict)
    # For layouts that only the values can split by image. `targets` is then one dict of arrays for
    # the whole batch, and this gets it once they are read. It returns None if they are no targets.
    unpack: Callable[["DetectionBatch"], "DetectionBatch | None"] | None = None
    # What `unpack` has counted in earlier batches from the same place. One batch may show little.
    votes: Counter[str] = field(default_factory=Counter)
    is_rotated: bool = False  # the boxes had angles, which `unpack` has dropped

    def declare(
        self,
        box_format: BoxFormat,
        *,
        relative: bool = False,
        num_classes: int | None = None,
        background: bool = False,
    ) -> "DetectionBatch":
        """The same batch, with what the model expects. The arguments are `check_targets`'."""
        convention, classes = BoxConvention(box_format, relative), Classes(num_classes, background)
        contract = Contract(convention, classes, image_max=None)
        overrides = {**LENIENT, **self.severity_overrides}
        return replace(self, contract=contract, habit=convention, severity_overrides=overrides)

    def values_to_read(self) -> list[Any]:
        """The arrays that `with_values` needs. Masks are large, and stay where they are."""
        return [value for target in self.targets for value in _small(target).values()]

    def with_values(self, values: Sequence[Any]) -> "DetectionBatch | None":
        """The batch with NumPy targets, one per image. None if the values show it to be none."""
        read = iter(values)
        targets = [{**t, **{key: next(read) for key in _small(t)}} for t in self.targets]
        batch = replace(self, targets=targets, unpack=None)
        return self.unpack(batch) if self.unpack else batch

    def on_host(self) -> "DetectionBatch | None":
        """As `with_values`, for callers that may wait for a device."""
        return self.with_values([to_numpy(value) for value in self.values_to_read()])


class Adapter:
    """Finds the targets in one way of passing a batch. Override either group of methods.

    An adapter only reads: it must not change the objects that it gets, nor wait for a device.
    """

    goes_by_shape = False  # if true, it is asked only where no adapter finds a key that it knows

    def parse(self, part: Any) -> DetectionBatch | None:
        """The targets, if `part` holds those of a whole batch.

        It is called with each container and tensor of a batch or of a call's arguments, outermost
        first. A dataset's sample is passed as a batch of one. detsan finds the images itself.
        """
        return None

    def knows(self, module: Any) -> bool:
        """Whether `parse_call` is for this module, which may lie inside another."""
        return False

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        """The batch in a call of a module that this adapter knows."""
        return None


def _small(target: Any) -> dict[str, Any]:
    items = target.items() if isinstance(target, Mapping) else ()
    return {key: value for key, value in items if key != "masks" and hasattr(value, "shape")}
