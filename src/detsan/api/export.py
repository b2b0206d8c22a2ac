"""`detsan.export`."""

from pathlib import Path
from typing import Literal, get_args

from detsan.api.extras import require_export_extra, require_train_extra
from detsan.api.notebook import unwatched
from detsan.errors import DetsanError
from detsan.findings.wording import require_choice

Format = Literal["onnx", "state-dict", "darknet"]


@unwatched()
def export(
    run: str | Path,
    *,
    format: Format = "onnx",
    out: str | Path | None = None,
    image: str | Path | None = None,
) -> list[Path]:
    """Export a run's best checkpoint, or a checkpoint file, and return the written files.

    They go into the folder `out`, or by default next to the checkpoint. An ONNX model is saved only
    if onnxruntime and PyTorch give the same detections on `image`, which is by default an image of
    the run's dataset.
    """
    require_choice("format", format, get_args(Format))
    if format == "onnx":
        require_export_extra("exporting to ONNX")
    elif image is not None:
        raise DetsanError(
            f"--image checks an ONNX model, and cannot be used with --format {format}"
        )
    require_train_extra("exporting")
    from detsan.training.exporting import export_checkpoint
    from detsan.training.run_folder import find_checkpoint

    checkpoint, test_image = find_checkpoint(Path(run)), Path(image) if image else None
    return export_checkpoint(checkpoint, format, Path(out or checkpoint.parent), test_image)
