"""A checkpoint that is loaded for prediction."""

import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import torch

from detsan.datasets.pixels import Pixels
from detsan.findings.terminal import Terminal
from detsan.training.checkpoints import read_checkpoint
from detsan.training.devices import choose_device
from detsan.training.models import find_model
from detsan.training.options import Options
from detsan.training.prediction.parallel import in_workers, stop_if_cancelled
from detsan.training.tiling import Found, ImageDetector
from detsan.training.validation import Thresholds

_SUSPECT_SCALE = 1 / 4  # for a run that does not record the size of its objects


class LoadedModel:
    """Runs a checkpoint as validation does. Of the options, it reads those about images."""

    def __init__(
        self,
        checkpoint: Path,
        options: Options,
        min_score: float | None,
        device: str | int | torch.device | None = None,
    ) -> None:
        device = choose_device(device)
        content, settings = read_checkpoint(checkpoint)
        self._detect = ImageDetector(settings, options.image_size, options.tile, stop_if_cancelled)
        self._detector = self._detect.load(content).to(device)
        self.device = next(self._detector.parameters()).device
        self._is_size_unknown = settings.usual_image is None and options.tile is None
        self._said: set[str] = set()
        self.conversion = settings.pixels.with_channels(options.channels)
        self.categories = settings.categories
        self.class_names, self.deep_images = settings.class_names, settings.deep_images
        self.thresholds = Thresholds.choose(
            min_score, content.get("min_scores"), len(self.categories)
        )
        self.has_masks = find_model(settings.model).masks

    def detect(
        self, images: Iterable[tuple[str, Pixels]], count: int
    ) -> Generator[tuple[str, Pixels, Found], None, None]:
        """Yield each image of (H, W, 3) bytes with its objects. Its name stands for it in remarks.

        If `count`, their number, is above 1, later images may be read before a result is yielded.
        """
        at_once = count if self.device.type == "cpu" else 1
        with closing(in_workers(self._detect_in, images, at_once)) as results:
            for name, pixels, found in results:
                for remark in self._remarks(found, pixels.shape[:2]):
                    self.say_once(name, remark)
                yield name, pixels, found

    def _detect_in(self, pixels: Pixels) -> Found:
        # The caller may be inside an autocast of its own.
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            return self._detect(self._detector, pixels)

    def say_once(self, name: str, remark: str) -> None:
        """Show a remark about an image, unless an earlier image had the same."""
        if remark not in self._said:
            self._said.add(remark)
            Terminal(sys.stderr).status(f"{name}: {remark}")

    def _remarks(self, found: Found, size_hw: tuple[int, ...]) -> Iterator[str]:
        if found.tiles > 1 and (tiling := self._detect.tiling):
            yield (
                f"predicting on overlapping tiles of {tiling.side} px, so that objects do not "
                "become too small (--tile 0 uses whole images)"
            )
        elif self._detect.is_unusually_large(size_hw) or (
            self._is_size_unknown and self._detect.size.scale(*size_hw) < _SUSPECT_SCALE
        ):
            yield (
                f"this large image is shrunk to {self._detect.size.longer} px. "
                "If small objects are missed, pass --tile PX"
            )
        if found.is_capped:
            yield (
                f"the model returns at most {self._detect.config.max_detections:,} objects per "
                "image or tile, and there seem to be more: pass a smaller --tile"
            )
