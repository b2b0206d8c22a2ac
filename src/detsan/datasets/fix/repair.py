"""Makes the repaired copy of a dataset.

The dataset is copied first, and after that only the copy is read. One fix can reveal another
problem: a row that becomes readable may hold a box outside its image. So the copy is inspected and
edited in rounds until nothing changes. That is also why a second repair changes nothing.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from detsan.datasets import Dataset, MaskReading, read_dataset
from detsan.datasets.check import Progress, inspect
from detsan.datasets.check.faults import severity_rank
from detsan.datasets.fix.changes import CHANGE_LIST, Repair, change_list
from detsan.datasets.fix.context import FixContext
from detsan.datasets.fix.destination import check_destination, output_folder
from detsan.datasets.fix.formats import EDITORS
from detsan.datasets.fix.inventory import Inventory, take_inventory
from detsan.datasets.fix.planning import guessable, plan
from detsan.datasets.fix.working_copy import ENCODING_RULE, WorkingCopy
from detsan.datasets.images.failures import MachineError
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, Policy
from detsan.formats import WritableFormat

_MAX_ROUNDS = 12  # an object gets one fix per round; none has needed even half this many


@dataclass(frozen=True)
class RepairJob:
    """The dataset to repair, and the user's options."""

    path: Path  # as given: a folder, or a file in one
    dataset: Dataset
    masks: MaskReading | None
    policy: Policy
    unsafe: bool
    progress: Progress | None = None
    to: WritableFormat | None = None


def write_copy(job: RepairJob, out: Path) -> Repair:
    """Write the repaired copy. On failure, raise DetsanError and leave `out` as it was."""
    try:
        inventory = take_inventory(job.path, job.dataset)
        check_destination(out, inventory.source_folders)
        with output_folder(out) as root:
            copy = _make_copy(inventory, root, link=False)
            repair, _ = _repair(job, inventory, copy)
            copy.write(CHANGE_LIST, change_list(repair.changes, repair.summary))
    except OSError as error:
        raise failure(error, f"cannot make the copy in {out}") from error
    return repair


def preview(job: RepairJob) -> Repair:
    """Return what `write_copy` would do, by repairing a temporary folder of links to the source."""
    try:
        inventory = take_inventory(job.path, job.dataset)
        with TemporaryDirectory(prefix="detsan-") as scratch:
            copy = _make_copy(inventory, Path(scratch, job.dataset.name or "copy"), link=True)
            repair, _ = _repair(job, inventory, copy)
    except OSError as error:
        raise failure(error, "cannot preview the repair") from error
    return replace(repair, findings=tuple(_in_source(f, copy, inventory) for f in repair.findings))


def repair_links(job: RepairJob, root: Path) -> tuple[Repair, FixContext]:
    """Repair a folder of links to the source, and also return its last inspection and editor."""
    inventory = take_inventory(job.path, job.dataset)
    copy = _make_copy(inventory, root, link=True)
    return _repair(job, inventory, copy)


def _make_copy(inventory: Inventory, root: Path, link: bool) -> WorkingCopy:
    configs = (inventory.config_file or "", *inventory.named_lists, *inventory.class_files)
    files = inventory.copy_to(root, link=link)
    copy = WorkingCopy(root, files, configs if inventory.is_darknet else ())
    copy.changes += inventory.omissions()
    return copy


def _repair(job: RepairJob, inventory: Inventory, copy: WorkingCopy) -> tuple[Repair, FixContext]:
    source, policy = job.dataset, job.policy
    moved = inventory.moved(source, copy.root)
    _make_self_contained(moved, inventory, copy, job)
    dataset = _read_copy(job, inventory, copy)
    _check_same(moved, dataset, copy)
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        inspection = inspect(dataset, "decode", job.progress)
        context = FixContext(inspection, EDITORS[dataset.format](copy, dataset, inventory))
        fixes = plan(context, policy, job.unsafe) if rounds_left else []
        if not copy.apply(fixes, dataset.images.file):
            break
        dataset = _read_copy(job, inventory, copy)
    summary = {
        "images_before": len(source.images),
        "objects_before": len(source.objects),
        "images_after": len(dataset.images),
        "objects_after": len(dataset.objects),
    }
    findings = sorted(policy.apply(inspection.findings()), key=severity_rank)
    rules = () if job.unsafe else tuple(sorted(guessable(context, policy)))
    return Repair(tuple(copy.changes), tuple(findings), rules, summary), context


def _make_self_contained(
    moved: Dataset, inventory: Inventory, copy: WorkingCopy, job: RepairJob
) -> None:
    editor, policy = EDITORS[moved.format](copy, moved, inventory), job.policy
    if policy.wants(ENCODING_RULE):
        for file in dict.fromkeys(editor.text_files()):
            copy.save_as_utf8(file)
    fixes = (fix for fix in editor.fix_paths() if fix.required or policy.wants(fix.rule))
    additions = editor.complete() if job.to == job.dataset.format else ()
    copy.apply([*fixes, *additions], moved.images.file)


def _read_copy(job: RepairJob, inventory: Inventory, copy: WorkingCopy) -> Dataset:
    try:
        path = copy.root / inventory.entry
        return read_dataset(path, job.dataset.format, job.masks, every_version=True)
    except MachineError:
        raise
    except DetsanError as error:
        raise DetsanError(
            f"the repairs would leave nothing usable in {job.path}, so no copy is made. "
            f"`detsan check` shows its problems, and --ignore turns a fix off. ({error})"
        ) from error


def _check_same(source: Dataset, copied: Dataset, copy: WorkingCopy) -> None:
    """Raise unless the new copy is read like its source, or fixes would change wrong rows."""
    before, after = (copy.files.intersection(dataset.images.file) for dataset in (source, copied))
    if before != after or len(source.objects) != len(copied.objects):
        example = f" (for example, {min(before ^ after)})" if before != after else ""
        raise DetsanError(
            f"a copy of this dataset would be read differently from the original{example}. "
            "Put its images and annotations under one folder, and give that folder."
        )


def _in_source(finding: Finding, copy: WorkingCopy, inventory: Inventory) -> Finding:
    """Move a finding from the preview's temporary folder to the same place in the source."""

    def moved(location: Location | None) -> Location | None:
        if location is None:
            return None
        place = copy.in_source(copy.relative(location))
        path = copy.first_path(place.file)
        file = inventory.files.get(path, inventory.placement.root / path)
        return replace(place, file=str(file))

    return replace(
        finding, location=moved(finding.location), origin=moved(finding.origin), evidence={}
    )


def failure(error: OSError, doing: str) -> DetsanError:
    place = f" ({error.filename})" if error.filename else ""
    return DetsanError(f"{doing}: {error.strerror or error}{place}")
