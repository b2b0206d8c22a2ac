"""Running a detector on one image. Validation and prediction share this, so that they agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from detsan.datasets.pixels import Pixels
from detsan.training.data.transforms import resized_input
from detsan.training.models import Detections, Detector
from detsan.training.settings import ImageSize, RunSettings, Tiling
from detsan.training.storage.checkpoints import load_weights
from detsan.training.tiling.merging import cut_into_tiles, merge

_CONFIDENT = 0.5
_MAX_SHRINKING = 1.4  # more than the largest image of the run's dataset was shrunk
_MAX_ZOOM_AT_SAME_LIMITS = 1.1
_LOOKS_USUAL_SIZE, _LOOKS_USUAL_COUNT = 0.75, 0.25  # as shares of the training images' medians


class Found(NamedTuple):
    detections: Detections  # on the CPU, in the image's own pixels
    tiles: int  # 1 if the image was seen whole
    is_capped: bool  # the detector's limit cut off confident detections


class ImageDetector:
    """Shows an image to a detector, whole or in tiles, so that objects have their usual size."""

    def __init__(
        self, settings: RunSettings, image_size: int | None = None, tile: int | None = None
    ) -> None:
        """`image_size` and `tile` are the user's options. A `tile` of 0 means whole images."""
        self._settings = settings
        self.size = ImageSize(image_size, image_size) if image_size else settings.image_size
        if tile is None and settings.options.tile == 0:
            tile = 0
        self._always_tiles = bool(tile or settings.tiling)
        self.tiling = None if tile == 0 else self._choose_tiling(image_size, tile)
        # An input that is larger than in training has room for more objects.
        self.config = settings.detector
        if (zoom := self._largest_zoom()) > _MAX_ZOOM_AT_SAME_LIMITS:
            self.config = self.config.with_room_for(round(self.config.max_detections * zoom**2))

    def load(self, checkpoint: dict[str, Any]) -> Detector:
        """Build the detector, with limits that suit these inputs, on the CPU and in eval mode."""
        detector = self.config.build(len(self._settings.categories))
        load_weights(detector, checkpoint)
        return detector.eval()

    def is_plain(self, size_hw: Sequence[int]) -> bool:
        """Return whether an image of this size is just resized, as a training sample would be."""
        is_as_trained = self.size == self._settings.image_size and not self._settings.tiling
        may_tile = self.tiling and (self._always_tiles or self.is_unusually_large(size_hw))
        return is_as_trained and not may_tile

    def is_unusually_large(self, size_hw: Sequence[int]) -> bool:
        """Return whether resizing would shrink it far more than any image of the run's dataset."""
        usual = self._settings.usual_image
        if usual is None or self._always_tiles:
            return False
        lowest_scale = min(usual.lowest_scale, self.size.scale(*usual.size_hw))
        return self.size.scale(*size_hw) * _MAX_SHRINKING < lowest_scale

    def __call__(self, detector: Detector, pixels: Pixels) -> Found:
        """Detect objects in (H, W, 3) bytes. The detector must be in eval mode."""
        size_hw = pixels.shape[:2]
        if self.tiling and self._always_tiles:
            return self._in_tiles(detector, pixels, self.tiling)
        scale = self.size.scale(*size_hw)
        whole = self._whole(detector, pixels, scale)
        if self.tiling and self.is_unusually_large(size_hw) and not self._looks_usual(whole, scale):
            return self._in_tiles(detector, pixels, self.tiling)
        return whole

    def _largest_zoom(self) -> float:
        trained = self._settings.image_size
        tile = self.tiling.side * self.tiling.scale if self.tiling else 0
        return max(tile / trained.shorter, self.size.longer / trained.longer)

    def _choose_tiling(self, image_size: int | None, tile: int | None) -> Tiling | None:
        trained, usual = self._settings.tiling, self._settings.usual_image
        if trained is None and usual:
            scale = self._settings.image_size.scale(*usual.size_hw)
            side = round(self._settings.image_size.shorter / scale)
            trained = Tiling.around(usual.large_object_side, side, scale)
        if tile and (image_size or trained is None):  # each tile is resized as an image would be
            overlap = min(trained.overlap, tile // 2) if trained else tile // 4
            return Tiling(tile, overlap, self.size.scale(tile, tile))
        if trained is None:
            return None
        side = tile or (round(image_size / trained.scale) if image_size else trained.side)
        return Tiling(side, min(trained.overlap, side // 2), trained.scale)

    def _looks_usual(self, whole: Found, scale: float) -> bool:
        """Tell a sharper picture of a usual scene from a wider view, whose objects would vanish.

        Only in the first does the whole image show enough objects of their usual size.
        """
        usual = self._settings.usual_image
        assert usual is not None
        boxes = whole.detections.boxes_xyxy[whole.detections.scores >= _CONFIDENT]
        if len(boxes) < max(1, _LOOKS_USUAL_COUNT * usual.objects):
            return False
        side = float((boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt().median()) * scale
        usual_side = usual.object_side * self.size.scale(*usual.size_hw)
        return side >= _LOOKS_USUAL_SIZE * usual_side

    def _whole(self, detector: Detector, pixels: Pixels, scale: float) -> Found:
        image = resized_input(pixels, scale).to(next(detector.parameters()).device)
        (detections,) = detector.detect([image])
        detections = detections.resized(image.shape[1:], pixels.shape[:2]).cpu()
        confident = int((detections.scores >= _CONFIDENT).sum())
        return Found(detections, 1, confident >= self.config.max_detections)

    def _in_tiles(self, detector: Detector, pixels: Pixels, tiling: Tiling) -> Found:
        tiles = cut_into_tiles(pixels.shape[:2], tiling.side, tiling.overlap)
        parts, is_capped = [], False
        for tile in tiles:
            left, top, right, bottom = tile.window_xyxy
            found = self._whole(detector, pixels[top:bottom, left:right], tiling.scale)
            parts.append(found.detections.moved(torch.tensor([left, top])))
            is_capped |= found.is_capped
        return Found(merge(tiles, parts), len(tiles), is_capped)
