"""`detsan.fix`."""

import os
from collections.abc import Iterable
from pathlib import Path

from detsan.api.progress import progress_bar
from detsan.datasets import Format, MaskReading, read_dataset
from detsan.errors import DetsanError
from detsan.findings.config import load_config
from detsan.fixes import Repair, RepairJob, preview, write_copy


def fix(
    dataset: str | Path,
    *,
    out: str | Path | None = None,
    diff: bool = False,
    unsafe_fixes: bool = False,
    format: Format | None = None,
    masks: MaskReading | None = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
) -> Repair:
    """Write a repaired copy of a dataset, in its format and layout. The source is never written.

    Args:
        dataset: A folder, which is copied whole; or a COCO file, a data.yaml or a .data file,
            which is copied with the files that it uses.
        out: A new or empty folder for the copy, and its list of changes, detsan-changes.json.
        diff: Only find out what would change. Then `out` is not needed, and not written.
        unsafe_fixes: Also apply the fixes that guess, such as converting the box format.
        format, masks: How to read the files, if that cannot be detected.
        select, ignore: The rules to repair and to report.

    Returns the `changes`, and the `findings` that remain. Only a progress bar is printed.
    """
    if not isinstance(dataset, str | os.PathLike):
        raise DetsanError(
            f"only files can be repaired: give a path, not a {type(dataset).__name__}"
        )
    if not (diff or out):
        raise DetsanError("say where the copy goes with --out DIR, or preview it with --diff")
    policy = load_config().policy(select, ignore)
    path = Path(os.path.expanduser(dataset))
    source = read_dataset(path, format, masks)
    with progress_bar("images") as progress:
        job = RepairJob(path, source, masks, policy, unsafe_fixes, progress)
        if diff or not out:
            return preview(job)
        return write_copy(job, Path(os.path.expanduser(out)))
