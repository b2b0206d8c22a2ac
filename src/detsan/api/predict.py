"""`detsan.predict`."""

import os
from pathlib import Path
from typing import Any

from detsan.api.extras import require_train_extra
from detsan.datasets import Channels, find_images
from detsan.errors import DetsanError
from detsan.training.options import choose_options, require_score
from detsan.training.prediction.folder import CSV, LABEL_MAPS, YOLO, OutputFolder
from detsan.training.storage.run_folder import find_checkpoint


def predict(
    run: str | Path,
    images: str | Path,
    *,
    out: str | Path,
    min_score: float | None = None,
    channels: Channels | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    csv: bool = False,
    label_maps: bool = False,
    yolo: bool = False,
) -> dict[str, Any]:
    """Detect objects in an image or a folder of images, using a run folder or a checkpoint.

    Writes `out`/predictions.json and `out`/pictures/, and returns the content of the JSON: a COCO
    document with scores, in the images' original pixels. Without `min_score` it holds every
    detection, as AP needs, and the pictures show those that reach their class's best threshold in
    validation. The other arguments are the flags of `detsan predict`. For images in memory, use
    `Predictor`.
    """
    require_train_extra("prediction")
    require_score(min_score)
    if not isinstance(images, str | os.PathLike):
        raise DetsanError(
            f"predict takes the path of an image or a folder, not {type(images).__name__}: "
            "use detsan.Predictor(run) for arrays, PIL images and lists"
        )
    options = choose_options({"channels": channels, "image_size": image_size, "tile": tile}, None)
    files, checkpoint = find_images(images), find_checkpoint(Path(run))
    wanted = {CSV: csv, LABEL_MAPS: label_maps, YOLO: yolo}
    folder = OutputFolder(Path(out), [name for name, is_wanted in wanted.items() if is_wanted])
    folder.require_writable()

    from detsan.training.prediction.files import predict_files
    from detsan.training.prediction.model import LoadedModel

    model = LoadedModel(checkpoint, options, min_score)
    if label_maps and not model.has_masks:
        raise DetsanError(f"label maps need masks, and {run} predicts only boxes: train mask-rcnn")
    root = Path(images) if Path(images).is_dir() else Path(images).parent
    return predict_files(model, root, files, folder)
