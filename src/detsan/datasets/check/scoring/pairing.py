"""Pairs a file's predictions with the ground truth, under the reading that fits it best."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detsan.datasets.check.inspection import Inspection
from detsan.datasets.check.scoring.classes import Numbering, possible_numberings
from detsan.datasets.check.scoring.images import Placing, possible_placings
from detsan.datasets.prediction_files import PredictionFile, RowLayout
from detsan.detection.scoring import MAX_IMAGES, Instances, ScoredImage
from detsan.detection.scoring.evaluation import spread
from detsan.detection.scoring.matching import Matching, TooManyOverlapsError
from detsan.detection.targets.objects import Flags, Integers, from_xyxy

_MIN_FIT = 0.05  # of the objects. Below it, the matches may be chance
_EQUAL_FIT = 0.99  # of the best


class GroundTruth:
    """A dataset's boxes in pixels, and in the predictions' format."""

    def __init__(self, inspection: Inspection, file: PredictionFile) -> None:
        self.dataset, self._sizes_hw = inspection.dataset, inspection.image_size_hw
        self._convention, self._canvas_hw = file.convention, np.nan_to_num(self._sizes_hw, nan=1)
        corners = replace(inspection.objects(), image_size_hw=self._canvas_hw).pixels_xyxy
        self._boxes = from_xyxy(corners, file.convention.format)
        self._is_usable = np.isfinite(self._boxes).all(1) & (self.dataset.objects.label >= 0)
        self._has_size: Flags = np.asarray(np.isfinite(self._sizes_hw).all(1))
        # Where both sides are in the same units, an image's size is not needed.
        has_same_units = self.dataset.convention.relative == file.convention.relative
        self.can_score: Flags = self._has_size | has_same_units

    def with_detections(self, image: int, detections: Instances) -> ScoredImage:
        objects, rows = self.dataset.objects, self.dataset.objects_of(image)
        rows = rows[self._is_usable[rows]]
        flags = objects.crowd[rows], objects.difficult[rows]
        if self._convention.relative:
            scale = self._canvas_hw[image, [1, 0, 1, 0]]
            detections = replace(detections, boxes=detections.boxes * scale)
        return ScoredImage(
            Instances(self._boxes[rows], objects.category_id[rows], None, *flags),
            detections,
            tuple(self._sizes_hw[image]) if self._has_size[image] else None,
            self.dataset.images.id[image],
        )


@dataclass(frozen=True)
class Pairing:
    """One reading of a file: which images it is for, what its rows hold, and what its ids mean."""

    truth: GroundTruth
    file: PredictionFile
    placing: Placing
    layout: RowLayout
    numbering: Numbering

    @cached_property
    def labels(self) -> Integers:
        return self.numbering.apply(self.file.labels)

    @cached_property
    def predicted(self) -> dict[int, list[Sequence[int]]]:
        """The rows of the detections, by image row."""
        rows = defaultdict(list)
        for image, fits in zip(self.file.images, self.placing.rows, strict=True):
            if len(fits) == 1:
                rows[fits[0]].append(image.rows)
        return dict(rows)

    def image(self, row: int) -> ScoredImage:
        rows = np.array([n for part in self.predicted.get(row, ()) for n in part], dtype=int)
        scores = np.ones(len(rows)) if self.layout.scores is None else self.layout.scores[rows]
        scores = np.nan_to_num(scores, nan=-np.inf)
        detections = Instances(self.layout.boxes[rows], self.labels[rows], scores)
        return self.truth.with_detections(row, detections)

    def fit(self, any_class: bool) -> tuple[float, int]:
        """Return the sum of the matched objects' IoUs, and the number of objects, on a sample."""
        rows = [fits[0] for fits in spread(self.placing.rows, MAX_IMAGES) if len(fits) == 1]
        images = [self.image(row) for row in dict.fromkeys(rows) if self.truth.can_score[row]]
        matching = Matching.of(images, self.file.convention.format)
        try:
            matches = matching.table(any_class=any_class)
        except TooManyOverlapsError:
            return 0, len(matching.objects)
        return float(matches.iou[matches.is_correct].sum()), len(matching.objects)


def best_pairing(inspection: Inspection, file: PredictionFile) -> tuple[Pairing, list[str]]:
    """Return the reading to score, and a sentence on each choice that the file left open."""
    dataset, truth = inspection.dataset, GroundTruth(inspection, file)
    placings, numberings = possible_placings(dataset, file), possible_numberings(dataset, file)
    by_boxes = _best(
        [
            Pairing(truth, file, placing, layout, numberings[0])
            for placing in placings
            for layout in file.layouts
        ],
        any_class=True,
    )
    by_class = _best([replace(by_boxes[0], numbering=each) for each in numberings], any_class=False)
    best = by_class[0]
    notes = [
        *_describe(
            "the predictions are paired with",
            [each.placing.description for each in by_boxes],
            is_news=len(placings) > 1,
        ),
        *_describe(
            "the rows are read as",
            [f"`class, {each.layout.columns}`" for each in by_boxes],
            is_news=best.layout.columns not in ("box, score", "box"),
        ),
        *_describe(
            "the class ids are read as",
            [each.numbering.description for each in by_class],
            is_news=len(numberings) > 1 or not best.numbering.is_expected,
        ),
    ]
    return best, notes


def _best(options: list[Pairing], any_class: bool) -> list[Pairing]:
    """Return the options that fit the ground truth best, in their order. If none fits, all."""
    if len(options) == 1:
        return options
    fits, object_counts = zip(*(option.fit(any_class) for option in options), strict=True)
    enough = _EQUAL_FIT * max(fits) if max(fits) >= _MIN_FIT * max(object_counts) else 0
    return [option for option, fit in zip(options, fits, strict=True) if fit >= enough]


def _describe(subject: str, choices: list[str], is_news: bool) -> Iterator[str]:
    chosen, *others = dict.fromkeys(choices)
    if others:
        yield f"{subject} {chosen}. That is a guess: {' or '.join(others)} would fit as well"
    elif is_news:
        yield f"{subject} {chosen}"
