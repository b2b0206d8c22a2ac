"""`detsan.predict` for image files, and `detsan.Predictor` for images in memory."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from numpy.typing import NDArray
from PIL import Image

from detsan.api.extras import require_train_extra
from detsan.api.notebook import unwatched
from detsan.datasets import Channels, find_images
from detsan.datasets.read import gc_paused
from detsan.errors import DetsanError
from detsan.findings.terminal import Terminal
from detsan.training.options import Options, choose_options, require_score
from detsan.training.prediction.folder import CSV, LABEL_MAPS, PICTURES, YOLO, OutputFolder
from detsan.training.run_folder import find_checkpoint

if TYPE_CHECKING:
    import torch

    from detsan.training.prediction.model import LoadedModel
    from detsan.training.prediction.result import Prediction, Predictions

_Device: TypeAlias = "str | int | torch.device | None"
_Image: TypeAlias = "NDArray[Any] | torch.Tensor | Image.Image | str | os.PathLike[str]"


@unwatched()
def predict(
    run: str | Path,
    images: str | Path,
    *,
    out: str | Path,
    min_score: float | None = None,
    channels: Channels | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    device: _Device = None,
    pictures: bool = True,
    csv: bool = False,
    label_maps: bool = False,
    yolo: bool = False,
) -> dict[str, Any]:
    """Detect objects in an image or a folder of images, using a run folder or a checkpoint.

    Writes `out`/predictions.json and `out`/pictures/, and returns the content of the JSON: a COCO
    document with scores, in the images' original pixels. Without `min_score` it holds every
    detection, as AP needs, and the pictures show those that reach their class's best threshold in
    validation. `pictures=False` skips them. The other arguments are the flags of `detsan predict`.
    For images in memory, use `Predictor`.
    """
    require_train_extra("prediction")
    require_score(min_score)
    if not isinstance(images, str | os.PathLike):
        raise DetsanError(
            f"predict takes the path of an image or a folder, not {type(images).__name__}: "
            "use detsan.Predictor(run) for arrays, tensors, PIL images and lists"
        )
    options = choose_options({"channels": channels, "image_size": image_size, "tile": tile}, None)
    files, checkpoint = find_images(images), find_checkpoint(Path(run))
    wanted = {PICTURES: pictures, CSV: csv, LABEL_MAPS: label_maps, YOLO: yolo}
    folder = OutputFolder(Path(out), [name for name, is_wanted in wanted.items() if is_wanted])
    folder.require_writable()

    model = _load(checkpoint, options, min_score, device)

    from detsan.training.prediction.files import predict_files

    if label_maps and not model.has_masks:
        raise DetsanError(f"label maps need masks, and {run} predicts only boxes: train mask-rcnn")
    root = Path(images) if Path(images).is_dir() else Path(images).parent
    return predict_files(model, root, files, folder)


def _load(
    checkpoint: Path, options: Options, min_score: float | None, device: _Device
) -> "LoadedModel":
    with gc_paused():  # importing torch creates many objects, and next to no garbage
        from detsan.training.prediction.model import LoadedModel

        return LoadedModel(checkpoint, options, min_score, device)


class Predictor:
    """A trained detector, loaded once from a run folder or a checkpoint.

    Call it with a NumPy array, a tensor, a PIL image or a path. A list of them, or an (N, C, H, W)
    batch, gives a list. Each image gives an object with `draw()` and the NumPy arrays `boxes`
    (x1, y1, x2, y2), `scores`, `labels` and `masks`, for the detections that score at least
    `min_score`. By default, each class has the threshold that the run's validation found best. A
    label is an index of `class_names` and of `min_scores`.

    An image is (H, W), (H, W, C) or (C, H, W), of any numeric type, with colors in RGB order. A
    photo may go from 0 to 255 or from 0 to 1, and must not be normalized. Each result keeps a
    compressed copy of its image to draw on, unless `pictures` is False. The other arguments are as
    in `detsan predict`.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        min_score: float | None = None,
        channels: Channels | None = None,
        image_size: int | None = None,
        tile: int | None = None,
        device: _Device = None,
        pictures: bool = True,
    ) -> None:
        require_train_extra("prediction")
        require_score(min_score)
        flags = {"channels": channels, "image_size": image_size, "tile": tile}
        options, checkpoint = choose_options(flags, None), find_checkpoint(Path(run))
        self._model, self._pictures = _load(checkpoint, options, min_score, device), pictures
        self.class_names, thresholds = self._model.class_names, self._model.thresholds
        self.min_scores = thresholds.by_label
        if not thresholds.is_given:
            Terminal(sys.stderr).status(f"objects need {thresholds.describe(self.class_names)}")

    @property
    def device(self) -> "torch.device":
        """Where the model runs. An image may be on any device."""
        return self._model.device

    # Types cannot tell an image from a batch, so typed code passes a batch as `list(batch)`.
    @overload
    def __call__(self, images: _Image) -> "Prediction": ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[_Image]) -> "Predictions": ...

    def __call__(self, images: Any) -> "Prediction | Predictions":
        from detsan.training.prediction.result import Predictions

        if getattr(images, "ndim", None) == 4:
            return Predictions(self._predict(list(images)))
        # An array can be iterated too, but its rows are not images.
        is_one = isinstance(images, str | bytes) or hasattr(images, "shape")
        if is_one or not isinstance(images, Iterable):
            return self._predict([images])[0]
        if isinstance(images, list | tuple):
            return Predictions(self._predict(images))
        # An iterator is not read ahead: a camera may put each frame into the same array.
        return Predictions(self._predict([image])[0] for image in images)

    @unwatched()
    def _predict(self, images: Sequence[object]) -> "list[Prediction]":
        from detsan.training.prediction.inputs import read_input
        from detsan.training.prediction.result import Prediction, compressed

        named = (read_input(image, self._model) for image in images)
        with closing(self._model.detect(named, len(images))) as results:
            return [
                Prediction(
                    found.detections,
                    pixels.shape[:2],
                    self.class_names,
                    self.min_scores,
                    compressed(pixels) if self._pictures else None,
                )
                for _, pixels, found in results
            ]
