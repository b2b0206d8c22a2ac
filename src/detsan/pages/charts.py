"""Lays out the charts that `charts.html` draws. Positions are percentages of the plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detsan.detection.arrays import Floats

_MAX_POINTS = 200
_MAX_DOTS = 30
_MAX_LINEAR_RATIO = 20


class Series(NamedTuple):
    name: str
    x: Floats
    y: Floats


class Tick(NamedTuple):
    position: float
    label: str


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # from the top left
    dotted: bool  # whether each point gets a dot; a single point is invisible without one


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]


class Bin(NamedTuple):
    label: str  # its lower edge
    total: int


class _Axis(NamedTuple):
    marks: Sequence[float]
    end: float
    is_log: bool = False

    def positions(self, values: Sequence[float] | Floats) -> list[float]:
        scaled = np.array([self.marks[0], self.end, *values], float)
        start, end, *rest = (np.log(scaled) if self.is_log else scaled).tolist()
        return [round(100 * (value - start) / (end - start), 2) for value in rest]

    def ticks(self) -> list[Tick]:
        labels = (f"{mark:,.0f}" if mark >= 1000 else f"{mark:g}" for mark in self.marks)
        return list(map(Tick, self.positions(self.marks), labels))


def chart(title: str, x_name: str, series: Sequence[Series], *, log: bool = False) -> Chart:
    """Lay out non-empty series of finite values. `log` allows a log scale if the range is wide."""
    series = [Series(name, _downsampled(x), _downsampled(y)) for name, x, y in series]
    xs, ys = np.concatenate([s.x for s in series]), np.concatenate([s.y for s in series])
    right = max(1.0, xs.max())
    x_axis = _Axis([mark for mark in _round_marks(0, right) if mark <= right], right)
    if log and 0 < _MAX_LINEAR_RATIO * ys.min() < ys.max():
        marks = _powers_of_ten(ys.min(), ys.max())
        y_axis = _Axis(marks, marks[-1], is_log=True)
    else:
        marks = _round_marks(min(0, ys.min()), ys.max() if ys.max() > 0 else 1)
        y_axis = _Axis(marks, marks[-1])
    lines = []
    for name, x, y in series:
        from_top = (round(100 - position, 2) for position in y_axis.positions(y))
        points = list(zip(x_axis.positions(x), from_top, strict=True))
        lines.append(Line(name, points, dotted=len(points) <= _MAX_DOTS))
    return Chart(title, x_name, x_axis.ticks(), y_axis.ticks(), lines)


def size_histogram(sides_px: Floats) -> list[Bin]:
    """Count sizes on a log scale, with two bins per doubling."""
    if not len(sides_px):
        return []
    steps = np.floor(2 * np.log2(sides_px)).clip(-2, 28).astype(int)
    first = steps.min() // 2 * 2
    counts = np.bincount(steps - first).tolist()
    edges = 2 ** ((first + np.arange(len(counts))) / 2)
    return list(map(Bin, (f"{edge:.0f}" if edge >= 1 else "<1" for edge in edges), counts))


def _downsampled(values: Floats) -> Floats:
    """Average neighboring values if there are too many to draw."""
    if len(values) <= _MAX_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MAX_POINTS)])


def _round_marks(low: float, high: float) -> list[float]:
    """Return about five ticks that cover the range, spaced by 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(n * power for n in (1, 2, 5, 10) if 5 * n * power >= high - low)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def _powers_of_ten(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / 5)
    return [10.0**power for power in range(first, last + step, step)]
