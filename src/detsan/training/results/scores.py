"""What a COCO evaluation says of each class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools.cocoeval import COCOeval

from detsan.targets.objects import Floats
from detsan.training.results.charts import Chart, Series, chart

_USUAL_SCORE = 0.5
_MOST_CURVES = 7


class ClassScore(NamedTuple):
    ap: float
    ap50: float
    precision: Floats  # at an IoU of 0.5, for evenly spaced recalls from 0 to 1


def scores_by_label(evaluation: COCOeval) -> dict[int, ClassScore]:
    """A class with no true object has no score."""
    by_class = np.moveaxis(evaluation.eval["precision"][..., 0, -1], 2, 0)  # (class, IoU, recall)
    return {
        int(label): ClassScore(precision.mean(), precision[0].mean(), precision[0])
        for label, precision in zip(evaluation.params.catIds, by_class, strict=True)
        if precision[0, 0] >= 0
    }


def precision_chart(kind: str, named: Sequence[tuple[str, ClassScore]]) -> Chart:
    """The mean of all the classes, and the first few of them."""
    curves = [(name, score.precision) for name, score in named]
    if len(curves) > 1:
        mean = np.mean([precision for _, precision in curves], axis=0)
        curves = [(f"mean of {len(curves):,} classes", mean), *curves[:_MOST_CURVES]]
    series = [Series(name, np.linspace(0, 1, len(y)), y) for name, y in curves]
    return chart(f"{kind.capitalize()} precision at IoU 0.5", "recall", series)


def best_threshold(evaluation: COCOeval) -> float:
    """The least score to keep for the highest F1, over all classes at an IoU of 0.5."""
    results = list(filter(None, evaluation.evalImgs))
    counted = [~result["dtIgnore"][0].astype(bool) for result in results]
    each = list(zip(results, counted, strict=True))
    scores = np.concatenate([[], *(np.array(result["dtScores"])[own] for result, own in each)])
    hits = np.concatenate([[], *(result["dtMatches"][0][own] > 0 for result, own in each)])
    if not hits.any():
        return _USUAL_SCORE
    objects = sum(np.count_nonzero(result["gtIgnore"] == 0) for result in results)
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * hits[order].cumsum() / (objects + np.arange(1, len(order) + 1))
    return float(scores[order][f1.argmax()])
