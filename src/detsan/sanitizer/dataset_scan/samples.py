"""Loading a few samples, and applying the target rules to them.

A draw is one load of a sample with one random seed. Random transforms make draws differ.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from detsan.crashlogs.exceptions import finding_for_exception
from detsan.datasets.check.page.content import sides_of
from detsan.detection.targets import Objects
from detsan.detection.targets.batch import BatchFindings, NumpyArrays, check_batch
from detsan.detection.targets.contract import Contract
from detsan.detection.targets.object_rules import check_objects
from detsan.detection.targets.objects import Floats
from detsan.errors import DetsanError
from detsan.findings import Finding, Sample
from detsan.pages.drawing import Canvas
from detsan.pages.drawing.arrays import viewable
from detsan.sanitizer.dataset_scan.parsing import ParsedSample, parse
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.sanitizer.runtime.ownership import choose_location

Draw = tuple[Sample, int, ParsedSample | Finding]  # with its seed; a finding if it failed to load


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
        return parse(load())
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
    draws: Iterable[Draw], contract: Contract, count: bool, pictures: bool
) -> ScanResult:
    """Check the samples together, since one image is not enough to show a box format.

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
    checked = _check(batch, contract)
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
    """One finding per faulty sample. A batch's finding quotes only its first sample's values."""
    for finding, positions in checked.findings:
        for position in positions:
            alone = (own for own, _ in _check([parsed[position]], contract).findings)
            same = (
                own for own in alone if (own.rule, own.severity) == (finding.rule, finding.severity)
            )
            yield position, next(same, finding)


def _picture(parsed: ParsedSample, contract: Contract) -> str:
    image, target = parsed.as_numpy()
    canvas = Canvas(viewable(image))
    objects: Objects | None = _check([parsed], contract).objects
    if objects is None:
        return canvas.draw()
    faulty = [row for defect in check_objects(objects, contract.classes) for row in defect.rows]
    labels = None if objects.labels is None else objects.labels.tolist()
    return canvas.draw(objects.pixels_xyxy, labels, target.get("masks", ()), faulty)
