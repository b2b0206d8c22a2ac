"""`detsan.export`."""

from pathlib import Path
from typing import Literal

from detsan.api.extras import require_train_extra
from detsan.errors import DetsanError


def export(
    run: str | Path, *, format: Literal["darknet"], out: str | Path | None = None
) -> list[Path]:
    """Write a run's best checkpoint, or the one named, for other programs. Returns the files.

    They go into the folder `out`, or else beside the checkpoint.
    """
    require_train_extra("exporting")
    if format != "darknet":
        raise DetsanError(f"there is no format {format!r}; choose darknet")
    from detsan.training.exporting import export_darknet
    from detsan.training.run_folder import find_checkpoint

    checkpoint = find_checkpoint(Path(run))
    return export_darknet(checkpoint, Path(out or checkpoint.parent))
