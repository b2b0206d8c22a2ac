"""The AP of a file of predictions, its findings, and what could not be scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detsan.datasets import text
from detsan.datasets.check.inspection import Inspection
from detsan.datasets.check.scoring.pairing import Pairing, best_pairing, with_notes_on_ids
from detsan.datasets.prediction_files import PredictionFile
from detsan.detection.scoring import (
    Evaluation,
    Matching,
    check_coverage,
    diagnose,
    mean_ap,
    sorted_by_id,
    within_ap_limit,
)
from detsan.detection.scoring.limits import check_saved_limits
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, counted


@dataclass(frozen=True)
class PredictionScores:
    findings: list[Finding]
    summary: dict[str, Any]
    not_seen: list[str]


def score_predictions(inspection: Inspection, file: PredictionFile) -> PredictionScores:
    with np.errstate(all="ignore"):  # a diverged model predicts any number
        return _score(inspection, file)


def _score(inspection: Inspection, file: PredictionFile) -> PredictionScores:
    dataset = inspection.dataset
    pairing, notes = best_pairing(inspection, file)
    rows, not_seen = _images_to_score(pairing)
    images = {row: pairing.image(row) for row in rows}
    receiver = f"in {file.path.name}"
    listed = Evaluation([*images.values()], file.convention.format, receiver, dataset.category_ids)
    by_id = replace(listed, images=[*sorted_by_id(images).values()])
    scores, diagnosis = _scores(by_id), diagnose(by_id)
    was_predicted = np.isin(rows, list(pairing.predicted)) if file.lists_every_image else None
    findings = [with_notes_on_ids(cause, dataset, file) for cause in diagnosis.causes]
    limit = check_saved_limits(listed.images, diagnosis.ap50 or scores["box_ap50"])
    findings += filter(None, [limit, check_coverage(listed, was_predicted)])
    if diagnosis.note and not findings:
        findings.append(diagnosis.note)
    findings += [*_unknown_images(pairing), *_not_finite(pairing)]
    return PredictionScores(
        [replace(finding, location=Location(str(file.path))) for finding in findings],
        {"file": str(file.path), "splits": pairing.placing.splits, **scores, "notes": notes},
        [*not_seen, *_unscored(pairing)],
    )


def _images_to_score(pairing: Pairing) -> tuple[list[int], list[str]]:
    """Return their rows, and a phrase for each group of images that is left out."""
    placing, files, not_seen = pairing.placing, pairing.truth.dataset.images.file, []
    rows = [row for row in placing.images if pairing.truth.can_score[row]]
    if not rows:
        raise DetsanError("scoring these predictions needs the images' sizes, so read the images")
    if unsized := len(placing.images) - len(rows):
        not_seen.append(f"the predictions for {counted(unsized, 'image')} of unknown size")
    if ambiguous := {fits[0]: fits for fits in placing.rows if len(fits) > 1}:
        alike = {row for fits in ambiguous.values() for row in fits}
        example = " and ".join(text.quoted(files[row]) for row in ambiguous[min(ambiguous)][:2])
        problem = f"{len(alike):,} images that the predictions do not tell apart, such as {example}"
        if not (rows := [row for row in rows if row not in alike]):
            raise DetsanError(f"the dataset has {problem}. Name each image with its folder")
        not_seen.append(problem)
    if elsewhere := len(pairing.predicted.keys() - placing.images):
        not_seen.append(f"the predictions for {counted(elsewhere, 'image')} of another split")
    return rows, not_seen


def _unscored(pairing: Pairing) -> Iterator[str]:
    if pairing.layout.scores is None:
        yield "the predictions' scores, which the files lack"
    is_unknown = ~np.isin(pairing.labels, pairing.truth.dataset.category_ids)
    if is_unknown.any():
        label = int(pairing.file.labels[is_unknown][0])
        name = pairing.file.class_names.get(label)
        yield (
            f"{counted(int(is_unknown.sum()), 'detection')} of classes that the dataset lacks, "
            f"such as {label if name is None else text.quoted(name)}"
        )


def _unknown_images(pairing: Pairing) -> Iterator[Finding]:
    pairs = zip(pairing.file.images, pairing.placing.rows, strict=True)
    if unknown := [image for image, rows in pairs if not rows]:
        example = text.quoted(unknown[0].name)
        yield Finding(
            "id-dangling",
            f"{counted(len(unknown), 'predicted image')} cannot be scored, such as {example}",
            "warning",
            why="The dataset has no image with this name or id.",
            help="Check that these predictions were made for this dataset.",
        )


def _not_finite(pairing: Pairing) -> Iterator[Finding]:
    layout = pairing.layout
    is_bad = ~np.isfinite(layout.boxes).all(1)
    if layout.scores is not None:
        is_bad |= ~np.isfinite(layout.scores)
    if is_bad.any():
        first = int(is_bad.argmax())
        image = next(image for image in pairing.file.images if first in image.rows)
        yield Finding(
            "box-not-finite",
            f"the box or the score of {counted(int(is_bad.sum()), 'detection')} is not finite, "
            f"first for the image {text.quoted(image.name)}",
            "warning",
            why="Such a box matches no object, and a score of NaN ranks last.",
            help="Check the model's weights for NaN, and predict in float32.",
        )


def _scores(evaluation: Evaluation) -> dict[str, Any]:
    """Return COCO's AP, with its limit on detections raised where an image needs that."""
    given = Matching.of(evaluation.images, evaluation.box_format)
    matching, limit = within_ap_limit(given)
    return {
        "images": len(evaluation.images),
        "detections": len(given.detections),
        "max_detections": limit,
        **mean_ap(matching.class_scores(), "box"),
        "errors": matching.table().error_counts(),
    }
