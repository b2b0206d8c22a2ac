"""The curves of a run, from its metrics.csv."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from detsan.pages.charts import Chart, Series, chart

_SPLITS = {"train": "training", "val": "validation"}
_SCORES = {
    "val/box_ap": "box AP",
    "val/box_ap50": "box AP50",
    "val/mask_ap": "mask AP",
    "val/mask_ap50": "mask AP50",
}


def training_charts(path: Path) -> list[Chart]:
    """Chart the AP, the loss and its terms, and the learning rate, if the file has them."""
    columns = _read_columns(path)
    losses = {column.partition("/")[2] for column in columns if "/loss" in column}
    columns_by_title = {"Validation AP": _SCORES}
    for loss in sorted(losses):
        title = loss.replace("_", ": ", 1).capitalize()
        columns_by_title[title] = {f"{split}/{loss}": name for split, name in _SPLITS.items()}
    columns_by_title["Learning rate"] = {"learning_rate": "learning rate"}
    charts = []
    for title, names in columns_by_title.items():
        series = [
            Series(name, *np.array(sorted(columns[column].items())).T)
            for column, name in names.items()
            if column in columns
        ]
        if series:
            charts.append(chart(title, "step", series, log=title.startswith("Loss")))
    return charts


def _read_columns(path: Path) -> dict[str, dict[int, float]]:
    """Read each column's finite values by step. If a step was repeated, the last value is used."""
    columns: dict[str, dict[int, float]] = defaultdict(dict)
    if path.is_file():
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.DictReader(file):
                for column, cell in row.items():
                    with suppress(ValueError, TypeError):  # an empty cell, or a truncated row
                        step, value = int(row["step"]), float(cell)
                        if column and math.isfinite(value):
                            columns[column][step] = value
    return columns
