"""`detsan.predict`."""

from pathlib import Path
from typing import Any

from detsan.api.extras import require_train_extra
from detsan.datasets import Channels, find_images
from detsan.errors import DetsanError


def predict(
    run: str | Path,
    images: str | Path,
    *,
    out: str | Path,
    min_score: float | None = None,
    channels: Channels | None = None,
) -> dict[str, Any]:
    """Detect objects in an image or a folder of images, using a run folder or a checkpoint.

    Writes `out`/predictions.json and `out`/pictures/, and returns the content of the JSON: a COCO
    document with scores, in the images' original pixels. Without `min_score` it holds every
    detection, as AP needs, and the pictures show those with a score of 0.5 or more.
    `channels` replaces the channels that the run was trained on.
    """
    require_train_extra("prediction")
    if min_score is not None and not 0 <= min_score <= 1:
        raise DetsanError(f"the minimum score must be from 0 to 1, not {min_score}")
    files = find_images(images)

    from detsan.training.predict import predict_files
    from detsan.training.storage.run_folder import find_checkpoint

    root = Path(images) if Path(images).is_dir() else Path(images).parent
    checkpoint = find_checkpoint(Path(run))
    return predict_files(checkpoint, root, files, Path(out), min_score, channels)
