"""Makes the repaired copy of a dataset.

The dataset is copied first, and after that only the copy is read. One fix can reveal another
problem: a row that becomes readable may hold a box outside its image. So the copy is inspected and
edited in rounds until nothing changes. That is also why a second repair changes nothing.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from detsan.datasets import Dataset, Format, MaskReading, read_dataset
from detsan.datasets.check import Progress, inspect
from detsan.datasets.check.faults import severity_rank
from detsan.datasets.fix.contents import take_inventory
from detsan.datasets.fix.fixers import FixContext
from detsan.datasets.fix.planning import guessable, plan
from detsan.datasets.formats.coco.editor import CocoEditor
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import CHANGE_LIST, Change
from detsan.datasets.formats.editing.inventory import Inventory
from detsan.datasets.formats.editing.working_copy import ENCODING_RULE, WorkingCopy
from detsan.datasets.formats.masks.editor import MaskEditor
from detsan.datasets.formats.voc.editor import VocEditor
from detsan.datasets.formats.yolo.editor import YoloEditor
from detsan.datasets.images.failures import MachineError
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, Policy, Report
from detsan.formats import WritableFormat
from detsan.overwriting import OutputKind, require_replaceable

EDITORS: dict[Format, type[Editor]] = {
    "coco": CocoEditor,
    "yolo": YoloEditor,
    "voc": VocEditor,
    "masks": MaskEditor,
}
_COPY = OutputKind("the copy", lambda _: False, is_folder=True)  # never replaced: users edit it
_SCHEMA = 1  # of the list of changes
_MAX_ROUNDS = 12  # an object gets one fix per round; none has needed even half this many


@dataclass(frozen=True)
class Repair:
    """The changes made in the copy, and the problems that remain."""

    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]  # errors first
    guessable: tuple[str, ...]  # the remaining rules that `unsafe_fixes` can fix
    summary: dict[str, int]  # the images and objects, before and after

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def __repr__(self) -> str:
        return f"<Repair: changes={len(self.changes)}, findings={len(self.findings)}>"

    def _repr_html_(self) -> str:
        summary = {"changes": len(self.changes), **self.summary}
        return Report(list(self.findings), summary)._repr_html_()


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
    with file_errors(f"cannot make the copy in {out}"):
        inventory = take_inventory(job.path, job.dataset)
        with output_folder(out, inventory.source_folders) as root:
            repair, _ = _repair(job, inventory, root, link=False)
            write_change_list(repair, root)
    return repair


def preview(job: RepairJob) -> Repair:
    """Return what `write_copy` would do, by repairing a temporary folder of links to the source."""
    with file_errors("cannot preview the repair"), TemporaryDirectory(prefix="detsan-") as scratch:
        repair, context = repair_links(job, Path(scratch, job.dataset.name or "copy"))
    return replace(repair, findings=tuple(_in_source(f, context.editor) for f in repair.findings))


def repair_links(job: RepairJob, root: Path) -> tuple[Repair, FixContext]:
    """Repair a folder of links to the source, and also return its last inspection and editor."""
    return _repair(job, take_inventory(job.path, job.dataset), root, link=True)


def summary_of(before: Dataset, after: Dataset) -> dict[str, int]:
    return {
        "images_before": len(before.images),
        "objects_before": len(before.objects),
        "images_after": len(after.images),
        "objects_after": len(after.objects),
    }


def write_change_list(repair: Repair, root: Path) -> None:
    """Write the list of changes. It uses none of COCO's keys, so it is never read as COCO."""
    changes = msgspec.to_builtins(repair.changes)
    document = {"schema": _SCHEMA, "summary": repair.summary, "changes": changes}
    text = json.dumps(document, indent=1, ensure_ascii=False)
    (root / CHANGE_LIST).write_bytes(text.encode(errors="backslashreplace") + b"\n")


def _repair(
    job: RepairJob, inventory: Inventory, root: Path, *, link: bool
) -> tuple[Repair, FixContext]:
    source, policy = job.dataset, job.policy
    configs = (inventory.config_file or "", *inventory.named_lists, *inventory.class_files)
    files = inventory.copy_to(root, link=link)
    copy = WorkingCopy(root, files, configs if inventory.is_darknet else ())
    copy.changes += inventory.omissions()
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
    findings = sorted(policy.apply(inspection.findings()), key=severity_rank)
    rules = () if job.unsafe else tuple(sorted(guessable(context, policy)))
    return Repair(tuple(copy.changes), tuple(findings), rules, summary_of(source, dataset)), context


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


def _in_source(finding: Finding, editor: Editor) -> Finding:
    """Move a finding from the preview's temporary folder to the same place in the source."""
    copy, inventory = editor.copy, editor.inventory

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


@contextmanager
def file_errors(doing: str) -> Iterator[None]:
    """Turn an OSError in the block into a DetsanError that starts with `doing`."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise DetsanError(f"{doing}: {error.strerror or error}{place}") from error


def _check_destination(out: Path, source_folders: Iterable[Path]) -> None:
    """Raise unless `out` is new or empty, and separate from the source. Links are resolved."""
    real = Path(os.path.realpath(out))
    for folder in source_folders:
        source = Path(os.path.realpath(folder))
        if real.is_relative_to(source):
            place = "is" if real == source else "is inside"
            raise DetsanError(
                f"{out} {place} the dataset's folder {folder}, which is never written. "
                "Choose a folder outside it."
            )
        if source.is_relative_to(real):
            raise DetsanError(f"{out} contains the dataset. Choose a new or empty folder.")
    require_replaceable(out, _COPY)


@contextmanager
def output_folder(out: Path, source_folders: Iterable[Path]) -> Iterator[Path]:
    """Create and yield the output folder. If the block fails, remove all that was written."""
    _check_destination(out, source_folders)
    real = Path(os.path.realpath(out))
    made = [folder for folder in (real, *real.parents) if not os.path.lexists(folder)]
    try:
        real.mkdir(parents=True, exist_ok=True)
        # The readers normalize paths as text, which is wrong for ".." after a link.
        yield real if ".." in out.parts else out
    except BaseException:
        _empty(real)
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
        raise


def _empty(folder: Path) -> None:
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink()
