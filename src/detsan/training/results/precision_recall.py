"""Precision-recall curves and the best score threshold, from a COCO evaluation."""

from collections.abc import Sequence

import numpy as np
from pycocotools.cocoeval import COCOeval

from detsan.training.evaluation.metrics import ClassScore
from detsan.training.results.charts import Chart, Series, chart

_DEFAULT_THRESHOLD = 0.5
_MAX_CURVES = 7


def precision_chart(kind: str, named: Sequence[tuple[str, ClassScore]]) -> Chart:
    """Chart the mean precision-recall curve, and the curves of the first few classes."""
    curves = [(name, score.precision) for name, score in named]
    if len(curves) > 1:
        mean = np.mean([precision for _, precision in curves], axis=0)
        curves = [(f"mean of {len(curves):,} classes", mean), *curves[:_MAX_CURVES]]
    series = [Series(name, np.linspace(0, 1, len(y)), y) for name, y in curves]
    return chart(f"{kind.capitalize()} precision at IoU 0.5", "recall", series)


def best_threshold(evaluation: COCOeval) -> float:
    """Find the score threshold with the highest F1, over all classes at an IoU of 0.5."""
    results = list(filter(None, evaluation.evalImgs))
    counted = [~result["dtIgnore"][0].astype(bool) for result in results]
    each = list(zip(results, counted, strict=True))
    scores = np.concatenate([[], *(np.array(result["dtScores"])[keep] for result, keep in each)])
    hits = np.concatenate([[], *(result["dtMatches"][0][keep] > 0 for result, keep in each)])
    if not hits.any():
        return _DEFAULT_THRESHOLD
    objects = sum(np.count_nonzero(result["gtIgnore"] == 0) for result in results)
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * hits[order].cumsum() / (objects + np.arange(1, len(order) + 1))
    return float(scores[order][f1.argmax()])
