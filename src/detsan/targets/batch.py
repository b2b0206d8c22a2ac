"""Judging a batch of images and targets, wherever its arrays live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detsan.findings import Finding, counted
from detsan.targets.contract import Contract
from detsan.targets.images import check_image
from detsan.targets.layout import check_layout, dtype_name, image_size_hw, is_float
from detsan.targets.object_rules import check_objects
from detsan.targets.objects import MaskSummaries, Objects, extents_from_projections


class Arrays(Protocol):
    """The few reductions that run where the data is, so that only summaries are read."""

    def value_range(self, array: Any) -> Sequence[Any]:
        """The lowest and the highest value."""

    def project(self, masks: Any) -> Sequence[Any]:
        """For (N, H, W): the maxima of each row and of each column, the minimum of each mask,
        and whether it holds a fraction. The last two are left out for unsigned integers."""

    def read(self, arrays: list[Any]) -> list[NDArray[Any]]:
        """All of them as NumPy arrays, in one transfer."""


class NumpyArrays:
    def value_range(self, array: Any) -> Sequence[Any]:
        return array.min(), array.max()

    def project(self, masks: Any) -> Sequence[Any]:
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


def check_batch(
    images: Sequence[Any], targets: Sequence[Any] | None, contract: Contract, arrays: Arrays
) -> BatchFindings:
    """Apply every target rule. Values are read once, through `arrays`."""
    result = BatchFindings()
    if targets is not None and len(targets) != len(images):
        message = f"{counted(len(images), 'image')} but {counted(len(targets), 'target')}"
        remedy = "Give one target an image. A DataLoader needs collate_fn=lambda b: tuple(zip(*b))."
        result.add(Finding("target-malformed", message, help=remedy), [])
        return result
    sizes = [image_size_hw(image, contract) for image in images]
    requests: list[dict[str, Sequence[Any]]] = []
    for position, image in enumerate(images):
        request = {"image": arrays.value_range(image)} if 0 not in image.shape else {}
        if targets is not None:
            findings, fit = check_layout(targets[position], sizes[position], contract)
            for finding in findings:
                result.add(finding, [position])
            request |= _request_objects(fit, arrays)
        requests.append(request)

    values = _read(requests, arrays)
    for position, sample in enumerate(values):
        if "image" in sample:
            lowest, highest = map(float, sample["image"])
            if found := check_image(dtype_name(images[position]), lowest, highest, contract):
                result.add(found, [position])
    result.objects = _gather_objects(values, sizes, contract)
    for finding, positions in _check_gathered(result.objects, values, contract):
        result.add(finding, positions)
    return result


def _request_objects(fit: dict[str, Any], arrays: Arrays) -> dict[str, Sequence[Any]]:
    if "boxes" not in fit or not fit["boxes"].shape[0]:
        return {}
    request: dict[str, Sequence[Any]] = {k: (fit[k],) for k in ("boxes", "labels") if k in fit}
    if "masks" in fit:
        request["masks"] = arrays.project(fit["masks"])
    return request


Values = dict[str, list[NDArray[Any]]]


def _read(requests: list[dict[str, Sequence[Any]]], arrays: Arrays) -> list[Values]:
    flat = [array for request in requests for group in request.values() for array in group]
    read = iter(arrays.read(flat))
    return [{key: [next(read) for _ in group] for key, group in r.items()} for r in requests]


def _gather_objects(
    values: list[Values], sizes: list[tuple[int, int]], contract: Contract
) -> Objects | None:
    held = {position: sample for position, sample in enumerate(values) if "boxes" in sample}
    if not held:
        return None
    counts = [len(sample["boxes"][0]) for sample in held.values()]
    labels = [
        sample["labels"][0] if "labels" in sample else np.zeros(count)
        for sample, count in zip(held.values(), counts, strict=True)
    ]
    masks = None
    if any("masks" in sample for sample in held.values()):
        table = _mask_table([sample.get("masks") for sample in held.values()], counts)
        masks = MaskSummaries(table[:, :4], table[:, 4:6], table[:, 6] > 0)
    whole_labels: NDArray[Any] = np.concatenate(labels)
    if whole_labels.dtype != np.int64:
        whole_labels = np.nan_to_num(whole_labels, nan=-1, posinf=-1, neginf=-1).astype(np.int64)
    return Objects(
        boxes=np.concatenate([sample["boxes"][0] for sample in held.values()], dtype=np.float64),
        image=np.repeat(list(held), counts),
        image_size_hw=np.array(sizes, dtype=np.float64),
        convention=contract.convention,
        labels=whole_labels,
        masks=masks,
    )


def _mask_table(projections: list[Any], counts: list[int]) -> NDArray[np.float64]:
    forms = {each and tuple(part.shape[1:] for part in each) for each in projections}
    if len(forms) == 1:  # images of one size need only one pass
        joined = [np.concatenate(parts) for parts in zip(*projections, strict=True)]
        return _mask_rows(joined, sum(counts))
    return np.concatenate([_mask_rows(*pair) for pair in zip(projections, counts, strict=True)])


def _mask_rows(projection: list[NDArray[Any]] | None, count: int) -> NDArray[np.float64]:
    """(N, 7): extent, lowest value, highest value, and whether there are fractions."""
    if projection is None:
        return np.full((count, 7), np.nan)
    rows, columns, *signed = projection
    table = np.zeros((count, 7))
    table[:, :4] = extents_from_projections(rows != 0, columns != 0)
    table[:, 5] = rows.max(1)
    if signed:
        table[:, 4], table[:, 6] = signed
    return table


def _check_gathered(
    objects: Objects | None, values: list[Values], contract: Contract
) -> Iterator[tuple[Finding, list[int]]]:
    if objects is None:
        return
    for defect in check_objects(objects, contract.classes):
        rows = defect.rows.tolist()
        if defect.rule.startswith("label"):  # samples without fit labels hold stand-ins
            rows = [row for row in rows if "labels" in values[objects.image[row]]]
        if rows:
            yield defect.finding(rows[0]), sorted(set(objects.image[rows].tolist()))
