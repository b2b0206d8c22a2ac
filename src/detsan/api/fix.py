"""`detsan.fix`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from detsan.api.progress import progress_bar
from detsan.datasets import Format, MaskReading, read_dataset
from detsan.datasets.fix import EDITORS, Repair, RepairJob, convert, preview, write_copy
from detsan.errors import DetsanError
from detsan.findings.config import load_config
from detsan.findings.wording import require_choice
from detsan.formats import WritableFormat


def fix(
    dataset: str | Path,
    *,
    out: str | Path | None = None,
    to: WritableFormat | None = None,
    diff: bool = False,
    unsafe_fixes: bool = False,
    format: Format | None = None,
    masks: MaskReading | None = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
) -> Repair:
    """Write a repaired copy of a dataset. The source is never written.

    Args:
        dataset: A folder, which is copied whole; or a COCO file, a data.yaml or a .data file,
            which is copied with the files that it uses.
        out: A new or empty folder for the copy, and its list of changes, detsan-changes.json.
        to: Write the copy as "coco" or "yolo". By default it keeps its format and layout.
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
    if to is not None:
        require_choice("to", to, get_args(WritableFormat))
    policy = load_config().policy(select, ignore)
    path = Path(os.path.expanduser(dataset))
    source = read_dataset(path, format, masks, every_version=True)
    if to is None and source.format not in EDITORS:
        raise DetsanError(
            f"detsan does not write the format {source.format}. Add --to coco or --to yolo."
        )
    folder = None if diff or not out else Path(os.path.expanduser(out))
    with progress_bar("images") as progress:
        job = RepairJob(path, source, masks, policy, unsafe_fixes, progress, to)
        if to is not None and to != source.format:
            return convert(job, to, folder)
        return write_copy(job, folder) if folder else preview(job)
