"""Loading a few samples, choosing their contract, and applying the target rules to them.

A draw is one load of a sample with one random seed. Random transforms make draws differ.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detsan.crashlogs.exceptions import finding_for_exception
from detsan.datasets.check.page import sides_of
from detsan.detection.adapters import DetectionBatch, parse_sample
from detsan.detection.adapters.adapter import without_angles
from detsan.detection.adapters.classes import stated_class_count
from detsan.detection.adapters.torchvision import TorchvisionAdapter, contract_of
from detsan.detection.arrays import Floats, to_numpy
from detsan.detection.boxes import BoxConvention, BoxFormat
from detsan.detection.images import channels_first
from detsan.detection.targets import Classes
from detsan.detection.targets.batch import BatchFindings, NumpyArrays, check_batch, target_to_numpy
from detsan.detection.targets.conventions import ConventionInference, describe_conventions
from detsan.detection.targets.object_rules import check_objects
from detsan.detection.targets.objects import Contract
from detsan.errors import DetsanError
from detsan.findings import Finding, Sample
from detsan.pages.picture import Picture
from detsan.pages.raster import thumbnail
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.sanitizer.runtime.ownership import choose_location

_MIN_FIT_SHARE = 0.75


@dataclass(frozen=True)
class ParsedSample:
    """The image and the target of one sample, as the adapters find them."""

    image: Any  # as the Dataset gave it
    target: Any
    default_convention: BoxConvention | None  # of its layout
    is_table: bool  # its layout has no keys, and so is only a hint of the convention

    def as_numpy(self) -> tuple[Any, Any]:
        return to_numpy(self.image), target_to_numpy(self.target)


Draw = tuple[Sample, int, ParsedSample | Finding]  # with its seed; a finding if it failed to load


def _parse(sample: Any) -> ParsedSample:
    """Parse a sample. Raise DetsanError if it has no image, or nothing that could be a target."""
    found = parse_sample(sample)
    # Here five columns are rotated boxes only if the sample says so. Otherwise they are a defect.
    is_malformed = found.unpack is without_angles and found.default_convention is None
    batch = (found.on_host() if found.unpack and not is_malformed else None) or found
    has_image = len(batch.images) and getattr(to_numpy(batch.images[0]), "ndim", 0) in (2, 3)
    if not (has_image and batch.targets):
        raise DetsanError(
            f"a sample is {_describe(sample)}, and detsan needs an image with its boxes: "
            '(image, {"boxes": ..., "labels": ...}), (image, rows) or one dict'
        )
    is_table = found.unpack is not None and not batch.is_rotated
    return ParsedSample(batch.images[0], batch.targets[0], batch.default_convention, is_table)


def _describe(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a dict of {', '.join(map(str, sample))}"
    if isinstance(sample, list | tuple):
        return f"({', '.join(type(part).__name__ for part in sample)})"
    return f"a {type(sample).__name__}"


def choose_contracts(
    first: Iterable[list[ParsedSample]],
    model: Any,
    num_classes: int | None,
    box_format: BoxFormat | None,
) -> tuple[list[Contract], str | None]:
    """Choose from the user's options first, then the model, then the first batches of samples.

    Returns a contract for each convention that is possible, the likeliest first, and what was
    assumed about the boxes.
    """
    batches = iter(first)
    samples = next(batches)
    parts = model.modules() if isinstance(model, nn.Module) else ()
    if detector := next(filter(TorchvisionAdapter().knows, parts), None):
        contract = contract_of(detector, training=True)
        # If the images are not tensors yet, more transforms will run before the model gets them.
        contract = replace(contract, torchvision=all(isinstance(s.image, Tensor) for s in samples))
        if num_classes is not None:
            contract = replace(contract, classes=replace(contract.classes, count=num_classes))
        if box_format in (None, "xyxy"):
            return [contract], None
    else:
        count = _class_count(model) if num_classes is None else num_classes
        contract = Contract(classes=Classes(count))
    conventions, assumed = _infer_conventions(samples, batches, box_format)
    return [replace(contract, convention=convention) for convention in conventions], assumed


def _infer_conventions(
    samples: list[ParsedSample], more: Iterator[list[ParsedSample]], box_format: BoxFormat | None
) -> tuple[list[BoxConvention], str | None]:
    """Infer what neither the user nor the samples' layout states, as `detsan run` does."""
    # An empty list or tensor fits several layouts, so prefer samples that have boxes.
    with_boxes = list(filter(_has_boxes, samples)) or samples
    hint = next((sample for sample in with_boxes if sample.default_convention), None)
    default = hint.default_convention if hint else None
    if hint and default and not hint.is_table:
        if not (box_format or default.relative):
            return [default], None
        box_format = box_format or default.format
    inference = ConventionInference(default)
    for batch in chain([samples], more):
        pairs = [sample.as_numpy() for sample in batch]
        images = [channels_first(image) for image, _ in pairs]
        inference.add(DetectionBatch(images, [target for _, target in pairs]).objects())
        if inference.is_final or box_format:
            break
    formats = [box_format] if box_format else inference.formats
    if not (box_format or default) and inference.fit_share < _MIN_FIT_SHARE:
        formats = ["xyxy"]  # the boxes are wrong in every format, so the fit says little
    conventions = [BoxConvention(name, inference.is_relative) for name in formats]
    return conventions, describe_conventions(conventions) if inference.count else None


def _has_boxes(parsed: ParsedSample) -> bool:
    target = target_to_numpy(parsed.target)
    return isinstance(target, dict) and bool(getattr(target.get("boxes"), "size", 0))


def _class_count(model: Any) -> int | None:
    if model is None:
        return None
    if count := stated_class_count(model):
        return count
    raise DetsanError(
        f"cannot tell how many classes {type(model).__name__} has: give --num-classes"
    )


@dataclass
class ScanResult:
    """The results of checking some samples. It can be pickled, so that a worker can return it."""

    findings: list[Finding] = field(default_factory=list)
    pictures: dict[Sample, str] = field(default_factory=dict)
    labels: Counter[int] = field(default_factory=Counter)
    sides_px: list[Floats] = field(default_factory=list)
    images: int = 0
    objects: int = 0


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def attempt(load: Callable[[], Any]) -> ParsedSample | Finding:
    try:
        return _parse(load())
    except StopIteration:
        raise
    except DetsanError as error:
        return Finding("target-malformed", str(error))
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
        stack = stacks.resolve(stacks.of_traceback(error.__traceback__))
        location, library = choose_location(stack)
        finding = finding_for_exception(kinds, str(error), while_loading=True)
        return replace(finding, location=location, origin=library)


def check_draws(
    draws: Iterable[Draw], contracts: list[Contract], count: bool, pictures: bool
) -> ScanResult:
    """Check the samples together, since one image is not enough to show a box format.

    A defect must hold under all the `contracts`, and is described under the first.
    `count` says whether to count their images and objects, which is done in the first draw only.
    """
    result, loaded = ScanResult(), []
    for sample, seed, parsed in draws:
        result.images += count
        if isinstance(parsed, Finding):
            result.findings.append(replace(parsed, samples=(sample,), evidence={"seed": seed}))
        else:
            loaded.append((sample, seed, parsed))
    batch = [parsed for _, _, parsed in loaded]
    contract, *others = contracts
    checked = _check(batch, contract)
    for other in others if checked.findings else ():
        faulty = {(f.rule, n) for f, positions in _check(batch, other).findings for n in positions}
        for finding, positions in checked.findings:
            positions[:] = [n for n in positions if (finding.rule, n) in faulty]
    for position, finding in _one_by_one(checked, batch, contract):
        sample, seed, parsed = loaded[position]
        evidence = {**finding.evidence, "seed": seed}
        result.findings.append(replace(finding, samples=(sample,), evidence=evidence))
        if pictures and sample not in result.pictures:
            with suppress(ValueError, TypeError, IndexError):  # the finding names the bad shape
                result.pictures[sample] = _picture(parsed, contract)
    if count and (objects := checked.objects):
        result.objects = len(objects.boxes)
        result.labels.update([] if objects.labels is None else objects.labels.tolist())
        result.sides_px.append(sides_of(objects.pixels_xyxy))
    return result


def _check(parsed: list[ParsedSample], contract: Contract) -> BatchFindings:
    if contract.torchvision:
        images, targets = [each.image for each in parsed], [each.target for each in parsed]
        return check_batch(images, targets, contract, TorchArrays(deferred=False))
    pairs = [each.as_numpy() for each in parsed]
    return check_batch([p[0] for p in pairs], [p[1] for p in pairs], contract, NumpyArrays())


def _one_by_one(
    checked: BatchFindings, parsed: list[ParsedSample], contract: Contract
) -> Iterator[tuple[int, Finding]]:
    """Yield one finding per faulty sample. A batch's finding quotes only its first one's values."""
    for finding, positions in checked.findings:
        for position in positions:
            alone = (each for each, _ in _check([parsed[position]], contract).findings)
            same = (f for f in alone if (f.rule, f.severity) == (finding.rule, finding.severity))
            yield position, next(same, finding)


def _picture(parsed: ParsedSample, contract: Contract) -> str:
    objects = _check([parsed], contract).objects
    defects = check_objects(objects, contract.classes) if objects else []
    faulty = [row for defect in defects for row in defect.rows]
    return thumbnail(Picture.of_sample(*parsed.as_numpy(), objects, faulty))
