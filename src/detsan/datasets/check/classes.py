"""Rules for a dataset's classes: misspelled names, and classes missing from a split."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.text import normalize_class_name
from detsan.detection.arrays import Flags, Integers
from detsan.detection.targets import Defect
from detsan.findings import Finding, Location, Severity, counted

_MIN_LENGTH = 3  # shorter names must match exactly: K and k may be different chess pieces
_MIN_TYPO_LENGTH = 6  # shorter real words can differ by one letter, such as horse and house
_RARER_BY = 5  # a typo is rare compared with the intended word
_MAX_CLASSES_FOR_TYPOS = 300  # a larger vocabulary has rare words that are one letter apart
_LONG_TAIL = 5  # this many classes with only one or two images each make a long tail
_SIGNIFICANCE = 0.05  # a class that is more likely than this to be missing by chance is a note
_MAX_NAMED = 8


@dataclass(frozen=True)
class Variant:
    """A class whose name looks like another spelling of a more common one."""

    label: int
    intended: int  # the label of the more common spelling
    is_typo: bool  # whether letters differ, and not only case or spaces


def count_objects(dataset: Dataset, images: Integers | None = None) -> dict[str, int]:
    """Count the objects of each declared class, in these images or in all."""
    labels = dataset.objects.label
    labels = labels if images is None else labels[np.isin(dataset.objects.image, images)]
    tally = _counts(dataset, labels)
    counts = dict.fromkeys(dataset.class_names, 0)
    for name, count in zip(dataset.class_names, tally.tolist(), strict=True):
        counts[name] += count  # two classes can have one name
    return counts


def find_variants(dataset: Dataset) -> list[Variant]:
    """Find the classes whose names look like variants of a more common class.

    Only classes with objects count, because Roboflow declares an unused class with a used name.
    """
    names, counts = dataset.class_names, _counts(dataset, dataset.objects.label)
    used = [label for label in np.argsort(-counts, kind="stable").tolist() if counts[label]]
    variants, first_of = [], dict[str, int]()
    for label in used:
        plain = normalize_class_name(names[label])
        key = plain if len(plain) >= _MIN_LENGTH else names[label].strip()
        # Keep numbers separate: 1_11 and 11_1 are different classes.
        intended = first_of.setdefault(" ".join([key, *re.findall(r"\d+", names[label])]), label)
        if intended != label:
            variants.append(Variant(label, intended, is_typo=False))
    if len(first_of) > _MAX_CLASSES_FOR_TYPOS:
        return variants
    correct: list[int] = []
    for label in first_of.values():
        common = (other for other in correct if counts[other] >= _RARER_BY * counts[label])
        word = next(
            (other for other in common if _differ_by_typo(names[label], names[other])), None
        )
        if word is None:
            correct.append(label)
        else:
            variants.append(Variant(label, word, is_typo=True))
    return variants


def misspelled(dataset: Dataset, variants: list[Variant]) -> Iterator[Fault]:
    """Report the objects that have the rarer spelling."""
    names, counts = dataset.class_names, _counts(dataset, dataset.objects.label)

    def fault(variant: Variant) -> Fault:
        rare, intended = names[variant.label], names[variant.intended]
        common = f"{intended!r}, which has {counted(counts[variant.intended], 'object')}"
        relation = "has the same name as" if rare == intended else "looks like"
        defect = Defect(
            "class-name-variant",
            np.flatnonzero(dataset.objects.label == variant.label),
            lambda _: f"the class {rare!r} {relation} {common}",
            certainty="likely" if variant.is_typo else "proven",
            help=f"If they are one class, call it {intended!r} everywhere, under one id.",
        )
        return Fault(defect, "objects", one_cause=True)

    return map(fault, variants)


def missing_from_splits(dataset: Dataset, variants: list[Variant]) -> Iterator[Finding]:
    """Report classes that only one of two splits has. A variant counts as its intended class."""
    image_counts = _images_per_class(dataset, variants)
    if "train" not in image_counts:
        return
    reported = np.zeros(len(dataset.class_names), bool)
    for present, absent in (("val", "train"), ("test", "train"), ("train", "val")):
        if present not in image_counts or absent not in image_counts:
            continue
        missing = (image_counts[present] > 0) & (image_counts[absent] == 0) & ~reported
        reported |= missing
        # With a long tail of rare classes, any split puts some of them on only one side.
        overall = image_counts[present] + image_counts[absent]
        long_tail = np.isin(overall, (1, 2)).sum() >= _LONG_TAIL
        sizes = len(dataset.splits[present]), len(dataset.splits[absent])
        chance = (sizes[0] / sum(sizes)) ** overall * np.count_nonzero(overall)
        expected = long_tail & (chance > _SIGNIFICANCE)
        yield from _report_missing(dataset, missing & ~expected, present, absent, "warning")
        yield from _report_missing(dataset, missing & expected, present, absent, "note")


def _images_per_class(dataset: Dataset, variants: list[Variant]) -> dict[str, Integers]:
    """Count the images that contain each class, per split that has objects."""
    count, objects = len(dataset.class_names), dataset.objects
    label_of = np.arange(count)
    for variant in reversed(variants):
        label_of[variant.label] = label_of[variant.intended]
    declared = objects.label >= 0
    pairs = np.sort(objects.image[declared] * count + label_of[objects.label[declared]])
    images, labels = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count or 1)
    image_counts = {
        name: _counts(dataset, labels[np.isin(images, members)])
        for name, members in dataset.splits.items()
    }
    return {name: counts for name, counts in image_counts.items() if counts.any()}


def _report_missing(
    dataset: Dataset, classes: Flags, present: str, absent: str, severity: Severity
) -> Iterator[Finding]:
    if not (names := [dataset.class_names[label] for label in np.flatnonzero(classes)]):
        return
    listed = ", ".join(map(repr, names[:_MAX_NAMED]))
    if len(names) > _MAX_NAMED:
        listed += f" and {len(names) - _MAX_NAMED:,} more"
    yield Finding(
        "class-missing-from-split",
        f"{listed} {'is' if len(names) == 1 else 'are'} in {present} but not in {absent}",
        severity=severity,
        location=Location(str(dataset.root)),
        evidence={"classes": names, "cause": f"in-{present}-not-{absent}"},
    )


def _counts(dataset: Dataset, labels: Integers) -> Integers:
    return np.bincount(labels[labels >= 0], minlength=len(dataset.class_names))


def _differ_by_typo(one: str, other: str) -> bool:
    """Return whether two names differ by one typo in one word. Numbers and codes never count."""
    words, other_words = (re.findall(r"[^\W\d_]+|\d+|[^\w\s-]", n.casefold()) for n in (one, other))
    if len(words) != len(other_words):
        return False
    differing = [pair for pair in zip(words, other_words, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1 or not "".join(differing[0]).isalpha():
        return False
    short, long = sorted(differing[0], key=len)
    at = next((n for n, (a, b) in enumerate(zip(short, long, strict=False)) if a != b), len(short))
    if not at or len(short) < _MIN_LENGTH:  # the first letter is rarely wrong
        return False
    if len(short) == len(long):
        swapped = short[:at] + short[at : at + 2][::-1] + short[at + 2 :] == long
        return swapped or (len(long) >= _MIN_TYPO_LENGTH and short[at + 1 :] == long[at + 1 :])
    plural_or_doubled = long == f"{short}s" or long[at] == long[at - 1]
    return short[at:] == long[at + 1 :] and (plural_or_doubled or len(long) >= _MIN_TYPO_LENGTH)
