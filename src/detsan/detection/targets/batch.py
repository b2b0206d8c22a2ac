"""Checking a batch of images and targets, as NumPy arrays or as tensors on any device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detsan.detection.targets.contract import Contract
from detsan.detection.targets.defect import Defect
from detsan.detection.targets.images import check_image
from detsan.detection.targets.layout import check_layout, dtype_name, image_size_hw, is_float
from detsan.detection.targets.masks import IdMap, summarize_projections
from detsan.detection.targets.object_rules import check_objects
from detsan.detection.targets.objects import Floats, Objects
from detsan.findings import Finding, counted

Values = dict[str, list[NDArray[Any]]]  # the values read from one sample, by field


class Arrays(Protocol):
    """The few reductions that run where the data is, so that only summaries are read."""

    def value_range(self, array: Any) -> Sequence[Any]:
        """The lowest and the highest value."""

    def project(self, masks: Any) -> Sequence[Any]:
        """Reduce (N, H, W) masks to four arrays.

        They are the maximum of each row, the maximum of each column, each mask's minimum, and
        whether each mask has a fractional value. The last two may be left out for unsigned
        integers. If nothing is returned, the masks' values are not checked.
        """

    def read(self, arrays: list[Any]) -> list[NDArray[Any]]:
        """All of them as NumPy arrays, in one transfer."""


class NumpyArrays:
    def value_range(self, array: Any) -> Sequence[Any]:
        return array.min(), array.max()

    def project(self, masks: Any) -> Sequence[Any]:
        if isinstance(masks, IdMap):
            masks = masks.ids == np.arange(1, masks.count + 1)[:, None, None]
        fractional = (masks % 1 != 0).any((1, 2)) if is_float(masks) else np.zeros(len(masks))
        return masks.max(2), masks.max(1), masks.min((1, 2)), fractional

    def read(self, arrays: list[Any]) -> list[NDArray[Any]]:
        return [np.asarray(array) for array in arrays]


@dataclass
class BatchFindings:
    """Findings, each with the positions in the batch of the samples that show it."""

    findings: list[tuple[Finding, list[int]]] = field(default_factory=list)
    objects: Objects | None = None

    def add(self, finding: Finding, positions: list[int]) -> None:
        for known, its_positions in self.findings:
            if (known.rule, known.severity) == (finding.rule, finding.severity):
                its_positions += [p for p in positions if p not in its_positions]
                return
        self.findings.append((finding, positions))

    def add_defects(self, defects: Iterable[Defect]) -> None:
        """Add defects whose rows are those of `objects`."""
        for defect in defects:
            if self.objects and len(defect.rows):
                positions = sorted(set(self.objects.image[defect.rows].tolist()))
                self.add(defect.finding(int(defect.rows[0])), positions)


class BatchCheck:
    """The target rules in two stages, so that the caller can choose when to read from a GPU.

    The constructor checks keys and shapes. `finish` gets the values of the arrays in `to_read`.
    """

    def __init__(
        self,
        images: Sequence[Any],
        targets: Sequence[Any] | None,
        contract: Contract,
        arrays: Arrays,
        sizes_hw: Sequence[tuple[int, int] | None] | None = None,
    ) -> None:
        """With `sizes_hw`, `images` may be empty. A size of None means that it is unknown."""
        self._contract, self._result = contract, BatchFindings()
        self._sizes = sizes_hw or [image_size_hw(image, contract) for image in images]
        self._dtypes = [dtype_name(image) for image in images]
        self._requests: list[dict[str, Sequence[Any]]] = []
        if targets is not None and len(targets) != len(self._sizes):
            self._result.add(_count_mismatch(len(self._sizes), len(targets)), [])
            return
        for position, size in enumerate(self._sizes):
            request = {}
            if len(images) and 0 not in (image := images[position]).shape:
                request["image"] = arrays.value_range(image)
            if targets is not None:
                findings, fields = check_layout(targets[position], size, contract)
                for finding in findings:
                    self._result.add(finding, [position])
                request |= _request_objects(fields, arrays)
            self._requests.append(request)

    @property
    def to_read(self) -> list[Any]:
        return [array for sample in self._requests for group in sample.values() for array in group]

    def gather(self, read: Iterable[NDArray[Any]]) -> BatchFindings:
        """Check shapes and images, and collect the objects without checking them yet."""
        result, remaining = self._result, iter(read)
        values = [
            {key: [next(remaining) for _ in group] for key, group in sample.items()}
            for sample in self._requests
        ]
        for position, sample in enumerate(values):
            if "image" in sample:
                lowest, highest = map(float, sample["image"])
                if found := check_image(self._dtypes[position], lowest, highest, self._contract):
                    result.add(found, [position])
        result.objects = _gather_objects(values, self._sizes, self._contract)
        return result

    def finish(self, read: Iterable[NDArray[Any]]) -> BatchFindings:
        result = self.gather(read)
        if result.objects:
            result.add_defects(check_objects(result.objects, self._contract.classes))
        return result


def check_batch(
    images: Sequence[Any], targets: Sequence[Any] | None, contract: Contract, arrays: Arrays
) -> BatchFindings:
    """Apply every target rule. Values are read once, through `arrays`."""
    check = BatchCheck(images, targets, contract, arrays)
    return check.finish(arrays.read(check.to_read))


def _count_mismatch(images: int, targets: int) -> Finding:
    return Finding(
        "target-malformed",
        f"{counted(images, 'image')} but {counted(targets, 'target')}",
        help="Pass one target dict per image: give the DataLoader "
        "collate_fn=lambda batch: tuple(zip(*batch)).",
    )


def _request_objects(fields: dict[str, Any], arrays: Arrays) -> dict[str, Sequence[Any]]:
    if "boxes" not in fields or not fields["boxes"].shape[0]:
        return {}
    request = {key: (value,) for key, value in fields.items() if key != "masks"}
    masks = arrays.project(fields["masks"]) if "masks" in fields else ()
    return {**request, "masks": masks} if masks else {**request}


def _gather_objects(
    values: list[Values], sizes: Sequence[tuple[int, int] | None], contract: Contract
) -> Objects | None:
    held = {position: sample for position, sample in enumerate(values) if "boxes" in sample}
    if not held:
        return None
    samples = list(held.values())
    counts = [len(sample["boxes"][0]) for sample in samples]
    masks = None
    if any("masks" in sample for sample in samples):
        masks = summarize_projections([sample.get("masks") for sample in samples], counts)
    return Objects(
        boxes=np.concatenate([sample["boxes"][0] for sample in samples], dtype=np.float64),
        image=np.repeat(list(held), counts),
        image_size_hw=np.array([size or (np.nan, np.nan) for size in sizes], dtype=np.float64),
        convention=contract.convention,
        labels=_gather_labels(samples, counts, contract),
        masks=masks,
        keypoints=_gather_keypoints(samples),
    )


def _gather_labels(samples: list[Values], counts: list[int], contract: Contract) -> NDArray[Any]:
    """All labels in one array. A sample without usable labels gets the first valid class."""
    first = int(contract.classes.background)
    labels: NDArray[Any] = np.concatenate(
        [
            sample["labels"][0] if "labels" in sample else np.full(count, first)
            for sample, count in zip(samples, counts, strict=True)
        ]
    )
    if labels.dtype != np.int64:
        labels = np.nan_to_num(labels, nan=-1, posinf=-1, neginf=-1).astype(np.int64)
    return labels


def _gather_keypoints(samples: list[Values]) -> Floats | None:
    if not all("keypoints" in sample for sample in samples):
        return None
    keypoints = [sample["keypoints"][0] for sample in samples]
    shapes = {each.shape[1:] for each in keypoints}
    if len(shapes) > 1 or shapes.pop()[1] not in (2, 3):
        return None
    return np.concatenate(keypoints, dtype=np.float64)
