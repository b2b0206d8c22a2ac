"""The objects that were found in an image: as NumPy arrays, as a picture, and in a notebook."""

import io
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detsan.datasets.pixels import Pixels
from detsan.errors import DetsanError
from detsan.findings.templates import render
from detsan.findings.wording import counted, listed
from detsan.pages import raster
from detsan.pages.captions import Color
from detsan.pages.picture import Picture, PlacedMask, Shapes
from detsan.training.models import Detections
from detsan.training.prediction.folder import JPEG_OPTIONS
from detsan.training.validation import with_score

_MAX_MASK_BYTES = 4 * 2**30

_PICTURE_SIDES_PX = (512, 8192)
_MAX_KEPT_SIDE_PX = 4096
_MAX_LOSSLESS_PIXELS = 256 * 256  # a smaller image is enlarged, and JPEG's errors would show

_TEMPLATE = "training/prediction/result.html"
_SHOWN_SIDE_PX, _THUMBNAIL_SIDE_PX = 640, 280
_MAX_CLASSES_SHOWN, _MAX_THUMBNAILS = 8, 9


class _ClassRow(NamedTuple):
    name: str
    color: Color  # of its boxes
    scores: list[float]


class Prediction:
    """The N objects found in one image, best first, in the image's own pixels."""

    boxes: NDArray[np.float32]  # (N, 4) x1, y1, x2, y2
    scores: NDArray[np.float32]  # (N,)
    labels: NDArray[np.int64]  # (N,) indices of the class names
    names: list[str]  # each object's class

    def __init__(
        self,
        detections: Detections,
        size_hw: Sequence[int],
        class_names: Sequence[str],
        min_scores: Sequence[float],
        image_file: bytes | None = None,
    ) -> None:
        """Keep the detections that reach their class's score. `image_file` is from `compressed`."""
        self._detections = kept = with_score(detections, min_scores)
        self._size_hw, self._class_names, self._image_file = size_hw, class_names, image_file
        self._best_score = float(detections.scores.max()) if len(detections) else None
        self.boxes = kept.boxes_xyxy.numpy().copy()
        self.scores, self.labels = kept.scores.numpy(), kept.labels.numpy()
        self.names = [class_names[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        counts = [f"{count:,} {name!r}" for name, count in Counter(self.names).most_common()]
        return f"<Prediction of {self._headline}{': ' * bool(counts)}{listed(counts)}>"

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, H, W) booleans, drawn on first use. None if the model predicts only boxes."""
        if self._detections.mask_grids is None:
            return None
        height, width = self._size_hw
        if (size := len(self) * height * width) > _MAX_MASK_BYTES:
            raise DetsanError(
                f"{len(self):,} masks of {width} x {height} px would take {size / 2**30:,.0f} GB: "
                "use label_map, which holds them all in one image"
            )
        masks = np.zeros((len(self), height, width), bool)
        for mask, patch in zip(masks, self._detections.mask_patches(self._size_hw), strict=True):
            mask[patch.rows, patch.columns] = patch.inside.numpy()
        return masks

    @cached_property
    def label_map(self) -> NDArray[Any] | None:
        """(H, W): 0 for background, and n + 1 for object n. The better object wins an overlap."""
        if self._detections.mask_grids is None:
            return None
        numbers = np.zeros(self._size_hw, np.uint16 if len(self) < 2**16 else np.int32)
        for number, patch in enumerate(self._detections.mask_patches(self._size_hw), start=1):
            region = numbers[patch.rows, patch.columns]
            region[patch.inside.numpy() & (region == 0)] = number
        return numbers

    def draw(self) -> Image.Image:
        """Return a new RGB image with the boxes, masks, class names and scores.

        It has the image's size, but one under 512 px is enlarged, and one over 4,096 px reduced.
        """
        if self._image_file is None:
            raise DetsanError("there is no image to draw on: the Predictor has pictures=False")
        return draw_on(_decompressed(self._image_file), self)

    def _repr_html_(self) -> str:
        rows = self._class_rows()
        return render(
            _TEMPLATE,
            headline=self._headline,
            picture=self._thumbnail(_SHOWN_SIDE_PX),
            rows=rows[:_MAX_CLASSES_SHOWN],
            other_rows=rows[_MAX_CLASSES_SHOWN:],
            best_score=self._best_score,
        )

    @property
    def _headline(self) -> str:
        height, width = self._size_hw
        return f"{counted(len(self), 'object')} in {width} x {height} px"

    def _class_rows(self) -> list[_ClassRow]:
        labels = self.labels.tolist()
        colors = raster.class_colors(labels)
        return [
            _ClassRow(self._class_names[n], colors[n], self.scores[self.labels == n].tolist())
            for n, _ in Counter(labels).most_common()
        ]

    def _thumbnail(self, side: int) -> str | None:
        if self._image_file is None:
            return None
        return raster.thumbnail(self._picture(_decompressed(self._image_file)), side)

    def _picture(self, pixels: Pixels) -> Picture:
        """Place the objects on `pixels`, which show the image at any size."""
        found = self._detections.resized(self._size_hw, pixels.shape[:2])
        masks = (
            PlacedMask(inside.numpy(), (columns.start, rows.start, columns.stop, rows.stop))
            for rows, columns, inside in found.mask_patches(pixels.shape[:2])
        )
        scores, labels = found.scores.tolist(), found.labels.tolist()
        shapes = Shapes(found.boxes_xyxy.numpy(), self.names, masks, scores=scores, classes=labels)
        return Picture(pixels, predictions=shapes)


class Predictions(list[Prediction]):
    """A list with one result per image. A notebook shows the first few as pictures."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> Prediction: ...

    @overload
    def __getitem__(self, index: slice) -> "Predictions": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Prediction | Predictions":
        if isinstance(index, slice):
            return Predictions(super().__getitem__(index))
        return super().__getitem__(index)

    def _repr_html_(self) -> str:
        objects = sum(map(len, self))
        return render(
            _TEMPLATE,
            headline=f"{counted(objects, 'object')} in {counted(len(self), 'image')}",
            gallery=[(len(r), r._thumbnail(_THUMBNAIL_SIDE_PX)) for r in self[:_MAX_THUMBNAILS]],
            total=len(self),
        )


def draw_on(pixels: Pixels, objects: Prediction) -> Image.Image:
    """Draw the objects on their image, as `detsan predict` does."""
    return raster.draw(objects._picture(pixels), *_PICTURE_SIDES_PX)


def compressed(pixels: Pixels) -> bytes:
    """Return an image file to draw on later. A video's raw frames would soon fill the memory."""
    step = max(1, max(pixels.shape[:2]) // _MAX_KEPT_SIDE_PX)  # Pillow would copy a huge one whole
    image, file = Image.fromarray(pixels[::step, ::step]), io.BytesIO()
    image.thumbnail((_MAX_KEPT_SIDE_PX, _MAX_KEPT_SIDE_PX), Image.Resampling.BILINEAR)
    if image.width * image.height <= _MAX_LOSSLESS_PIXELS:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", **JPEG_OPTIONS)
    return file.getvalue()


def _decompressed(image_file: bytes) -> Pixels:
    with Image.open(io.BytesIO(image_file)) as image:
        return np.asarray(image)
