"""Chooses the format and the units of boxes whose file does not state them."""

from dataclasses import dataclass

import numpy as np

from detsan.datasets.formats.records.objects import Style
from detsan.detection.boxes import (
    BOX_FORMATS,
    FORMAT_NAMES,
    BoxConvention,
    BoxFormat,
    box_centers,
    to_xyxy,
)
from detsan.detection.targets import Objects
from detsan.detection.targets.conventions import ConventionInference
from detsan.findings import Finding, counted

# Small boxes nearly always fit both as a corner and as a center. The usual format then gives way
# only to one in which all boxes fit, and only if more than a few do not fit in the usual one.
_ALL, _MIN_MISFITS, _MIN_MISFIT_SHARE = 0.998, 4, 0.02
_MIN_CORRELATION = 0.5
_HELP = 'To state it, give each record a field "bbox_format": "xyxy", "xywh" or "cxcywh".'
_WHY = "If that is wrong, every box is misplaced. `detsan check --html FILE` draws them."


@dataclass(frozen=True)
class Choice:
    format: BoxFormat
    finding: Finding | None = None  # says what was inferred


def choose_format(style: Style, sample: Objects) -> Choice:
    """Return the format of boxes of this style. `sample` has some of them, in known units."""
    for name in BOX_FORMATS:
        if style == name:
            return Choice(name)
    relative = sample.convention.relative
    usual = BoxConvention("cxcywh" if style == "createml" or relative else "xywh", relative)
    # Fields called width and height are believed, unless the boxes refute that.
    free, named = ConventionInference(), ConventionInference(default=usual)
    declared = {
        name: ConventionInference(declared=BoxConvention(name, relative)) for name in BOX_FORMATS
    }
    for inference in (free, named, *declared.values()):
        inference.add(sample)
    possible = free.formats if style == "bare" else named.formats
    misfits = (1 - declared[usual.format].fit_share) * free.count
    is_refuted = usual.format not in possible or (
        free.fit_share >= _ALL
        and round(misfits) >= max(_MIN_MISFITS, _MIN_MISFIT_SHARE * free.count)
        and (style == "bare" or free.formats[0] != "xyxy")
    )
    are_corners = possible[0] == "xyxy" and free.count >= _MIN_MISFITS
    chosen = free.formats[0] if is_refuted or are_corners else usual.format
    as_good = [name for name in free.formats if declared[name].fit_share >= free.fit_share]
    if chosen == "xyxy":
        chosen = _unless_large(sample, as_good)
    others = [name for name in (as_good if is_refuted else free.formats) if name != chosen]
    return Choice(chosen, _finding(style, usual, chosen, others, free.count))


def _unless_large(sample: Objects, formats: list[BoxFormat]) -> BoxFormat:
    """Choose corners, unless these are sizes of objects so large that they all fit as corners.

    Such objects are in the middle of their images, and only a far corner moves with the near one.
    """
    near, far = np.hsplit(sample.boxes - sample.boxes.mean(0), 2)
    if not (near * far).sum() < _MIN_CORRELATION * np.linalg.norm(near) * np.linalg.norm(far):
        return "xyxy"
    sizes_wh = sample.canvas_xyxy[:, 2:]  # if they are NaN, the first format wins

    def off_center(name: BoxFormat) -> float:
        centers = box_centers(sample.in_pixels(to_xyxy(sample.boxes, name))) / sizes_wh
        return float(np.abs(centers - 0.5).mean())

    return min(["xyxy", *formats], key=off_center)


def _finding(
    style: Style, usual: BoxConvention, chosen: BoxFormat, others: list[BoxFormat], count: int
) -> Finding | None:
    read_as = BoxConvention(chosen, usual.relative)
    if style == "createml":
        message = f"boxes are read as {read_as}, in which they fit, though CreateML gives centers"
        finding = Finding(
            "box-format", message, "warning", certainty="likely", why=_WHY, help=_HELP
        )
        return None if chosen == usual.format else finding
    evidence = f"inferred from how {counted(count, 'box')} fit their images"
    rest = f"; {' or '.join(FORMAT_NAMES[name] for name in others)} would fit too" if others else ""
    return Finding(
        "annotation-missing",
        f"boxes are {read_as}: the format is not stated, and is {evidence}{rest}",
        "note",
        certainty="likely",
        why=_WHY,
        help=_HELP,
        evidence={"cause": "box-format"},
    )
