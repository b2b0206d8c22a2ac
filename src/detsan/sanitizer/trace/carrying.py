"""Carrying a file's objects to where its pixels went, and comparing targets with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from PIL import Image

from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import (
    BOX_FORMATS,
    BoxConvention,
    box_sizes,
    iou,
    is_placeholder,
    to_xyxy,
)
from detsan.detection.targets.masks import extents_from_projections
from detsan.sanitizer.recording.on_disk import Array
from detsan.sanitizer.trace.annotations import AnnotatedImage
from detsan.sanitizer.trace.geometry import project_boxes
from detsan.sanitizer.trace.records import Piece, TracedSample, View

_MIN_IOU = 0.8
_SLACK_PX = 1.5  # by which each edge may be off, as with rounding or VOC's pixels that start at 1
_MIN_SIDE_PX = 4
_MAX_TARGETS = 24  # of one sample
_MIN_LOOSE_IOU = 0.25  # of a box that is drawn anew around a cut or rotated object
_MAX_BLIND_SHARE = 0.3
_ROTATED = 0.02
_WHOLE_SHARE = 0.95
_SAME_IMAGE = 0.98  # the correlation of two thumbnails
_THUMBNAIL = 24, 24

UNIT_SQUARE = np.array([[0.0, 0, 1, 1]])
FLIPS = np.array(
    [[[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, -1, 1], [0, 0, 1]]]
)  # of x, y


@dataclass(frozen=True)
class Reading:
    """One way to read the four numbers of a target."""

    convention: BoxConvention
    is_y_first: bool = False
    is_unpadded: bool = False  # 0..1 is the image before it was padded, as in DETR

    def corners(self, boxes: Floats, size_wh: Floats, unpadded: Floats | float = 1) -> Floats:
        """Return xyxy in pixels. `unpadded` is the share of each side that is no padding."""
        corners = to_xyxy(
            boxes[:, [1, 0, 3, 2]] if self.is_y_first else boxes, self.convention.format
        )
        if not self.convention.relative:
            return corners
        return corners * np.tile(size_wh * (unpadded if self.is_unpadded else 1), 2)

    def __str__(self) -> str:
        return (
            f"y1, x1, y2, x2 in {self.convention.units}"
            if self.is_y_first
            else str(self.convention)
        )


READINGS = [
    Reading(BoxConvention(format, relative), is_y_first, is_unpadded)
    for is_unpadded, is_y_first, relative in product((False, True), repeat=3)
    for format in BOX_FORMATS
    if (format == "xyxy" or not is_y_first) and (relative or not is_unpadded)
]


@dataclass(frozen=True, eq=False)
class Source:
    """A piece of a sample whose map and objects are known."""

    piece: Piece
    matrix: Floats
    image: AnnotatedImage


@dataclass(frozen=True)
class Carried:
    """Objects in a view's pixels."""

    whole: Floats  # (K, 4) xyxy, also where they leave the image
    visible: Floats  # the same, cut to their piece
    is_loose: Flags  # a box that is drawn anew around the cut or rotated object may be smaller
    slack_px: float = _SLACK_PX

    def overlaps(self, targets: Floats) -> Floats:
        """Return the (N, K) IoU of xyxy targets with the objects."""
        return np.asarray(self._ious(targets).max(0))

    def fit(self, targets: Floats) -> Flags:
        """Return which of the xyxy targets lie on which objects, as (N, K)."""
        distance = np.abs(targets[:, None] - self._both).max(3).min(0)
        outward = (targets[:, None] - self.whole) * (-1, -1, 1, 1)
        with_whole, with_visible = self._ious(targets)
        is_inside = (outward <= 2 * self.slack_px).all(2) & (with_visible >= _MIN_LOOSE_IOU)
        is_close = (np.maximum(with_whole, with_visible) >= _MIN_IOU) | (distance <= self.slack_px)
        return np.asarray(is_close | (is_inside & self.is_loose))

    @cached_property
    def _both(self) -> Floats:
        """(2, 1, K, 4): the whole boxes, and the visible ones."""
        return np.stack([self.whole, self.visible])[:, None]

    def _ious(self, targets: Floats) -> Floats:
        return iou(targets[:, None], self._both)


@dataclass(frozen=True, eq=False)
class Placed:
    """A traced sample in one view that has its targets, with the objects of its files."""

    traced: TracedSample
    sources: list[Source]
    view: View
    to_view: Floats  # the map from the sample, which a script may have resized, padded or flipped
    is_cut: bool = True  # its objects are cut to what their pieces show

    @cached_property
    def size(self) -> Floats:
        """The view's width, height, width and height."""
        return np.tile(self.view.size_hw[::-1], 2).astype(float)

    def in_pixels(self, corners: Floats) -> Floats:
        """Turn xyxy boxes in the sample's unit square into the view's pixels."""
        return project_boxes(self.to_view, corners) * self.size

    @cached_property
    def objects(self) -> Carried:
        return self.carry([source.matrix for source in self.sources], self.is_cut)

    def carry(self, matrices: list[Floats], is_cut: bool = True) -> Carried:
        """Carry each piece's objects by its matrix. `is_cut` cuts them to what the piece shows."""
        whole, visible, is_loose, zoom = [], [], [], 1.0
        for source, matrix in zip(self.sources, matrices, strict=True):
            boxes = project_boxes(matrix, source.image.corners)
            x1, y1, x2, y2 = _extent(source.piece.visible) if is_cut else UNIT_SQUARE[0]
            cut = boxes.clip((x1, y1, x1, y1), (x2, y2, x2, y2))
            whole.append(self.in_pixels(boxes))
            visible.append(self.in_pixels(cut))
            is_whole = box_sizes(cut).prod(1) >= _WHOLE_SHARE * box_sizes(boxes).prod(1)
            is_loose.append(~is_whole | is_rotated(matrix))
            frame = self.in_pixels(project_boxes(matrix, UNIT_SQUARE))
            zoom = max(zoom, (box_sizes(frame) / source.image.size_hw[::-1]).max())
        return Carried(np.vstack(whole), np.vstack(visible), np.hstack(is_loose), _SLACK_PX * zoom)

    def all_targets(self, reading: Reading) -> Floats:
        """Return every target as xyxy in the view's pixels."""
        assert self.view.boxes is not None
        return reading.corners(self.view.boxes, self.size[:2], np.abs(np.diag(self.to_view)[:2]))

    def judged(self, reading: Reading) -> Flags:
        """Return the first targets that are real, large enough, and on pixels of known origin."""
        assert self.view.boxes is not None
        targets, blind = self.all_targets(reading), self._blind
        sizes = np.abs(box_sizes(targets))
        is_real = np.isfinite(targets).all(1) & ~is_placeholder(self.view.boxes)
        # Scripts also give one box of the whole image to a sample that has no objects.
        is_real &= len(targets) > 1 or (sizes < _WHOLE_SHARE * self.size[:2]).any(1)
        rows = np.flatnonzero(is_real & (sizes.min(1) >= _MIN_SIDE_PX))[:_MAX_TARGETS]
        in_sample = project_boxes(np.linalg.inv(self.to_view), targets[rows] / self.size)
        spans = (in_sample.clip(0, 1) * np.tile(blind.shape[::-1], 2)).round().astype(int)
        parts = (blind[y1:y2, x1:x2] for x1, y1, x2, y2 in spans)
        is_judged = np.zeros(len(targets), bool)
        is_judged[rows] = [part.sum() <= _MAX_BLIND_SHARE * part.size for part in parts]
        return is_judged

    def targets(self, reading: Reading) -> Floats:
        return self.all_targets(reading)[self.judged(reading)]

    @cached_property
    def _blind(self) -> Flags:
        known = {id(source.piece) for source in self.sources}
        others = [piece.visible for piece in self.traced.pieces if id(piece) not in known]
        return np.asarray(np.logical_or.reduce([self.traced.is_unknown, *others]))


def is_flipped(matrix: Floats) -> bool:
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def is_rotated(matrix: Floats) -> bool:
    linear = np.abs(matrix[:2, :2])
    return bool(max(linear[0, 1], linear[1, 0]) > _ROTATED * linear.max())


def find_in(views: list[View], sample: View) -> tuple[View, Floats] | None:
    """Return the view that shows this sample, and the map to it. None if none clearly does."""
    wanted = _thumbnail(sample.gray, (1, 1))
    places = [
        (view, extent)
        for view in views
        for extent in dict.fromkeys(_extents(sample.size_hw, view.size_hw))
    ]
    if not places:
        return None
    shown = _standardized([_thumbnail(view.gray, extent) for view, extent in places])
    correlations = shown @ _standardized([wanted, wanted[:, ::-1], wanted[::-1]]).T
    # The first is the plainest, so it wins among equals.
    place, flip = np.unravel_index(
        np.nan_to_num(correlations).round(3).argmax(), correlations.shape
    )
    view, extent = places[place]
    to_view = np.diag([*extent, 1]) @ (np.eye(3), *FLIPS)[flip]
    return (view, to_view) if correlations[place, flip] >= _SAME_IMAGE else None


def _extents(size_hw: tuple[int, int], view_hw: tuple[int, int]) -> Iterator[tuple[float, float]]:
    """Yield the shares of a view that an image may fill: stretched, padded, or both scaled."""
    height, width = np.divide(size_hw, view_hw)
    yield 1.0, 1.0
    if max(width, height) <= 1:
        yield width, height
    yield width / max(width, height), height / max(width, height)


def _thumbnail(gray: Array, extent: tuple[float, float]) -> Floats:
    box = 0, 0, extent[0] * gray.shape[1], extent[1] * gray.shape[0]
    return np.asarray(Image.fromarray(gray).resize(_THUMBNAIL, Image.Resampling.BILINEAR, box))


def _standardized(thumbnails: list[Floats]) -> Floats:
    """Return a row for each, such that the product of two rows is their correlation."""
    rows = np.reshape(thumbnails, (len(thumbnails), -1)).astype(float)
    rows -= rows.mean(1, keepdims=True)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-20))


def _extent(visible: Flags) -> Floats:
    """Return the box around a grid's pixels, in the unit square."""
    extent = extents_from_projections(np.array([visible.any(1)]), np.array([visible.any(0)]))[0]
    return np.asarray(extent / np.tile(visible.shape[::-1], 2))
