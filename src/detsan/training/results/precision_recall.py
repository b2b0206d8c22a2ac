"""Precision-recall curves, at an IoU of 0.5."""

from collections.abc import Sequence

import numpy as np

from detsan.detection.scoring import ClassScore
from detsan.pages.charts import Chart, Series, chart

_MAX_CURVES = 7


def precision_chart(kind: str, named: Sequence[tuple[str, ClassScore]]) -> Chart:
    """Chart the mean precision-recall curve, and the curves of the first few classes."""
    curves = [(name, score.precision) for name, score in named]
    if len(curves) > 1:
        mean = np.mean([precision for _, precision in curves], axis=0)
        curves = [(f"mean of {len(curves):,} classes", mean), *curves[:_MAX_CURVES]]
    series = [Series(name, np.linspace(0, 1, len(y)), y) for name, y in curves]
    return chart(f"{kind.capitalize()} precision at IoU 0.5", "recall", series)
