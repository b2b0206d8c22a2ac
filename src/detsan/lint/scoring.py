"""Scores a file of predictions against a dataset, and applies the evaluation rules."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detsan.datasets import Dataset, text
from detsan.datasets.folders import as_posix, folded, stem_of
from detsan.datasets.prediction_files import PredictedImage, PredictionFile
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, counted
from detsan.lint.inspection import Inspection
from detsan.predictions import Boxes, Evaluation, ScoredImage, check_coverage, diagnose
from detsan.predictions.errors import count_errors
from detsan.predictions.limits import check_saved_limits, scored_detections
from detsan.predictions.matching import COCO_IOUS, Matching
from detsan.targets.objects import from_xyxy

_SPLIT_PREFERENCE = ("val", "test", "unsplit", "train")
_CLASSES_SHOWN = 8
_MIN_SHARE_IN_SPLIT = 0.95

Placed = dict[int, list[PredictedImage]]  # by the dataset's image row


@dataclass(frozen=True)
class Scoring:
    findings: list[Finding]
    summary: dict[str, Any]
    not_seen: list[str]


def score_predictions(inspection: Inspection, file: PredictionFile) -> Scoring:
    dataset = inspection.dataset
    placed = _place_images(dataset, file)
    splits = _splits_of(dataset, placed)
    rows = np.unique(np.concatenate([dataset.splits[name] for name in splits])).tolist()
    scored = dict(_scored_images(inspection, file, rows, placed))
    if not scored:
        raise DetsanError("scoring these predictions needs the images' sizes, so read the images")
    images, receiver = list(scored.values()), f"in {file.path.name}"
    evaluation = Evaluation(images, file.convention.format, receiver, dataset.category_ids)
    was_predicted = np.isin(list(scored), list(placed)) if file.lists_every_image else None
    diagnosis = diagnose(evaluation)
    findings = [_with_assumed_ids(cause, dataset, file) for cause in diagnosis.causes]
    findings += check_saved_limits(images)
    findings += filter(None, [check_coverage(evaluation, was_predicted)])
    if diagnosis.note and not findings:
        findings.append(diagnosis.note)
    findings += _unknown_images(file, placed)
    not_seen = [] if file.has_scores else ["the predictions' scores, which the files lack"]
    if unsized := len(rows) - len(scored):
        not_seen.append(f"the predictions for {counted(unsized, 'image')} of unknown size")
    return Scoring(
        [replace(finding, location=Location(str(file.path))) for finding in findings],
        {"file": str(file.path), "splits": splits, **_scores(evaluation)},
        not_seen,
    )


def _place_images(dataset: Dataset, file: PredictionFile) -> Placed:
    """Go by file names or by ids, whichever places more. An id may be the name of a file."""
    splits = [dataset.splits[name].tolist() for name in _SPLIT_PREFERENCE if name in dataset.splits]
    files = {row: folded(dataset.images.file[row]) for rows in splits for row in rows}
    by_stem = defaultdict(list)
    for row, name in files.items():
        by_stem[stem_of(name).lstrip("0")].append(row)

    def named(written: str | None) -> int | None:
        path = folded(as_posix(written or ""))
        options = by_stem.get(stem_of(path).lstrip("0"), ()) if path else ()
        return max(options, key=lambda row: _shared_ending(files[row], path), default=None)

    def by_id(rows: Iterable[int]) -> Placed:
        row_of: dict[str | None, int] = {dataset.images.id[row]: row for row in rows}
        return _grouped(file.images, lambda image: None if image.file else row_of.get(image.id))

    ways = [
        _grouped(file.images, lambda image: named(image.file)),
        *map(by_id, [*splits, files]),  # the splits' files may repeat each other's ids
        _grouped(file.images, lambda image: named(image.id and f"{image.id}.jpg")),
        _grouped(file.images, lambda image: named(image.id)),
    ]
    if file.images and not any(ways):
        raise DetsanError(
            f"no image of {file.path} is in the dataset. Its first is {_name(file.images[0])}, "
            f"and the dataset's first is {text.quoted(dataset.images.file[0])}"
        )
    return max(ways, key=len)


def _splits_of(dataset: Dataset, placed: Placed) -> list[str]:
    """The one split that nearly all predictions are for, or else every split that has some."""
    names = [name for name in _SPLIT_PREFERENCE if name in dataset.splits]
    counts = {name: np.isin(dataset.splits[name], list(placed)).sum() for name in names}
    main = [name for name in names if counts[name] >= _MIN_SHARE_IN_SPLIT * len(placed)]
    return main[:1] or [name for name in dataset.splits if counts[name]]


def _name(image: PredictedImage) -> str:
    return text.quoted(image.file or image.id or "")


def _grouped(images: list[PredictedImage], row_of: Callable[[PredictedImage], Any]) -> Placed:
    placed = defaultdict(list)
    for image in images:
        if (row := row_of(image)) is not None:
            placed[row].append(image)
    return dict(placed)


def _shared_ending(first: str, second: str) -> tuple[bool, int]:
    """For images with one stem: whether the names are the same, and how many folders are."""
    (name, *folders), (other, *others) = (path.split("/")[::-1] for path in (first, second))
    return name == other, sum(a == b for a, b in zip(folders, others, strict=False))


def _scored_images(
    inspection: Inspection, file: PredictionFile, rows: list[int], placed: Placed
) -> Iterator[tuple[int, ScoredImage]]:
    """Both sides in pixels. Where both are in 0..1, an image's size is not needed."""
    dataset, sizes_hw = inspection.dataset, inspection.image_size_hw
    objects, needs_size = dataset.objects, dataset.convention.relative != file.convention.relative
    canvas_hw = np.nan_to_num(sizes_hw, nan=1)
    corners = replace(inspection.objects(), image_size_hw=canvas_hw).pixels_xyxy
    boxes, ids = from_xyxy(corners, file.convention.format), _dataset_ids(dataset, file)
    is_usable = np.isfinite(boxes).all(1) & (objects.label >= 0)
    for row in rows:
        has_size = bool(np.isfinite(sizes_hw[row]).all())
        if needs_size and not has_size:
            continue
        own = dataset.objects_of(row)
        own = own[is_usable[own]]
        flags = objects.crowd[own], objects.difficult[own]
        ground_truth = Boxes(boxes[own], objects.category_id[own], None, *flags)
        table = np.array([r for image in placed.get(row, ()) for r in image.rows]).reshape(-1, 6)
        labels = np.array([ids.get(n, n) for n in table[:, 0].astype(int).tolist()], dtype=int)
        scale = canvas_hw[row, [1, 0, 1, 0]] if file.convention.relative else 1
        detections = Boxes(table[:, 2:] * scale, labels, np.nan_to_num(table[:, 1]))
        yield row, ScoredImage(ground_truth, detections, tuple(sizes_hw[row]) if has_size else None)


def _dataset_ids(dataset: Dataset, file: PredictionFile) -> dict[int, int]:
    """The dataset's id for each predicted one: by name, or in YOLO's files by position."""
    names = map(text.normalise_class_name, dataset.class_names)
    by_name = dict(zip(names, dataset.category_ids, strict=True))
    given = {n: text.normalise_class_name(name) for n, name in file.class_names.items()}
    if ids := {n: by_name[name] for n, name in given.items() if name in by_name}:
        spare = max([*dataset.category_ids, *given]) + 1  # for classes that the dataset lacks
        return {n: ids.get(n, spare + n) for n in given}
    if not file.convention.relative or dataset.format == "yolo":
        return {}
    return dict(enumerate([*dataset.category_ids, max(dataset.category_ids, default=0) + 1]))


def _with_assumed_ids(finding: Finding, dataset: Dataset, file: PredictionFile) -> Finding:
    """Where the classes have only names, it may be detsan's order that is wrong."""
    has_ids = dataset.traits.class_ids or file.class_names
    if finding.rule != "prediction-labels" or has_ids:
        return finding
    ids = range(len(dataset.class_names)) if file.convention.relative else dataset.category_ids
    pairs = [f"{n} for {name}" for n, name in zip(ids, dataset.class_names, strict=True)]
    shown = ", ".join(pairs[:_CLASSES_SHOWN]) + ", ..." * (len(pairs) > _CLASSES_SHOWN)
    note = f"The dataset's files give no ids, so detsan takes {shown}."
    return replace(finding, notes=(*finding.notes, note))


def _unknown_images(file: PredictionFile, placed: Placed) -> Iterator[Finding]:
    known = {id(image) for images in placed.values() for image in images}
    if unknown := [image for image in file.images if id(image) not in known]:
        example = _name(unknown[0])
        yield Finding(
            "id-dangling",
            f"{counted(len(unknown), 'predicted image')} cannot be scored, such as {example}",
            "warning",
            why="The dataset has no image with this name or id.",
            help="Check that these predictions were made for this dataset.",
        )


def _scores(evaluation: Evaluation) -> dict[str, Any]:
    """COCO's AP, except that its limit on detections is raised where an image needs that."""
    with np.errstate(all="ignore"):
        given = Matching.of(evaluation.images, evaluation.box_format)
        counts = np.bincount(given.objects.image[~given.objects.is_ignored])
        limit = scored_detections(counts.tolist())
        matching = replace(given, detections=given.detections.best_of_each_class(limit))
        by_iou = [list(matching.ap_by_class(iou).values()) or [0.0] for iou in COCO_IOUS]
        return {
            "images": len(evaluation.images),
            "detections": len(given.detections),
            "box_ap": float(np.mean(by_iou)),
            "box_ap50": float(np.mean(by_iou[0])),
            "errors": count_errors(matching),
        }
