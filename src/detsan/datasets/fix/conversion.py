"""Repairs a dataset in a temporary folder of links, and writes the result in another format.

A format with no editor is first written as COCO, faults included, and repaired as that.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from detsan.datasets import Dataset, read_dataset
from detsan.datasets.check import Inspection, inspect
from detsan.datasets.check.faults import condense
from detsan.datasets.fix.repair import (
    EDITORS,
    Repair,
    RepairJob,
    file_errors,
    output_folder,
    repair_links,
    summary_of,
    write_change_list,
)
from detsan.datasets.formats.coco.writer import note_special_images, write_coco
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import Change
from detsan.datasets.formats.editing.output import ConvertedCopy
from detsan.datasets.formats.editing.working_copy import ENCODING_RULE, WorkingCopy
from detsan.datasets.formats.yolo.writer import write_yolo
from detsan.datasets.images.failures import MachineError
from detsan.errors import DetsanError
from detsan.findings import Finding, Location
from detsan.findings.rules import GROUPS
from detsan.formats import WritableFormat

_WRITERS: dict[WritableFormat, Callable[[ConvertedCopy], None]] = {
    "coco": write_coco,
    "yolo": write_yolo,
}
_OTHER_FIELDS = (
    "only images, splits, classes, boxes, masks and keypoints are written; any attributes, tags, "
    "ids and other files stay in the source"
)
# What only Ultralytics refuses in the source needs no repair, since the writers make new files.
_YOLO_ONLY = (*(rule.name for rule in GROUPS["YOLO datasets"]), "keypoint-outside-image")


def convert(job: RepairJob, to: WritableFormat, out: Path | None) -> Repair:
    """Write the repaired dataset to `out`, or with no `out` only return what would change."""
    _require_known_encodings(job)
    with file_errors(f"cannot convert {job.path}"), TemporaryDirectory(prefix="detsan-") as scratch:
        if out is None:
            return _convert(job, to, Path(scratch), None)
        with output_folder(out, [job.dataset.root]) as root:
            write_change_list(repair := _convert(job, to, Path(scratch), root), root)
        return repair


def _require_known_encodings(job: RepairJob) -> None:
    """Refuse to write names as UTF-8 if their encoding is a guess, since it may garble them."""
    guessed = next((f for f in job.dataset.findings if f.rule == ENCODING_RULE), None)
    if guessed and not job.unsafe:
        raise DetsanError(
            f"{guessed.message}, which is a guess. Save it as UTF-8, or pass --unsafe-fixes if "
            "`detsan check` shows the right class names"
        )


def _convert(job: RepairJob, to: WritableFormat, scratch: Path, out: Path | None) -> Repair:
    source, changes, stage = job.dataset, list[Change](), None
    if source.format not in EDITORS:
        stage = _new_copy(inspect(source, "decode", job.progress), scratch / "coco", link=True)
        write_coco(stage)
        job = replace(job, path=stage.root, dataset=_read_back(stage, "coco"), masks=None, to=None)
    repair, context = repair_links(
        replace(job, policy=replace(job.policy, ignore=(*job.policy.ignore, *_YOLO_ONLY))),
        scratch / "repaired" / (source.name or "copy"),
    )
    inspection, editor = context.inspection, context.editor
    output = _new_copy(inspection, out or scratch / "converted", link=out is None, editor=editor)
    _WRITERS[to](output)
    if to == "coco":
        note_special_images(output)
    output.note_dataset(f"write the dataset as {to.upper()}", _OTHER_FIELDS)
    written = _read_back(output, to)
    if source.traits.class_ids and source.category_ids != written.category_ids:
        reason = f"they keep their order and names, and start at {written.category_ids[0]}"
        output.note_dataset("renumber the classes", reason)

    provenance = _Provenance(source, editor.copy, stage)
    changes += map(provenance.of_source_change, stage.changes if stage else ())
    # Paths were corrected only so that the temporary copy could be read.
    changes += [provenance.of_repair(c) for c in repair.changes if c.rule != "path-not-portable"]
    changes += map(provenance.of_conversion, output.changes)
    # Records that could not be read are not in the copy, so checking it would not show them.
    unread = source.findings if stage else map(provenance.of_finding, _unread(inspection.dataset))
    left = inspect(written, "decode", job.progress).findings()
    if out is None:  # the preview's folder will be gone
        left = tuple(_inside(finding, output.root) for finding in left)
    findings = condense(job.policy.apply([*unread, *left]))
    return Repair(tuple(changes), findings, repair.guessable, summary_of(source, written))


def _new_copy(
    inspection: Inspection, root: Path, *, link: bool, editor: Editor | None = None
) -> ConvertedCopy:
    defects = [fault.defect for fault in inspection.faults if fault.table == "images"]
    size_hw, were_read = inspection.image_size_hw, inspection.loaded_size_hw[:, 0] > 0
    return ConvertedCopy(
        inspection.dataset, size_hw, were_read, defects, root, link=link, editor=editor
    )


def _unread(dataset: Dataset) -> list[Finding]:
    """Return the findings about records and keypoints that could not be written."""
    about_keypoints = ("target-count-mismatch", "keypoint-units")
    return [*dataset.findings, *(f for f in dataset.compatibility if f.rule in about_keypoints)]


def _read_back(output: ConvertedCopy, format: WritableFormat) -> Dataset:
    try:
        return read_dataset(output.root, format)
    except MachineError:
        raise
    except DetsanError as error:
        reasons = (f" ({c.image}: {c.reason})" for c in output.changes if c.image)
        raise DetsanError(
            f"no image with objects can be written as {format.upper()}{next(reasons, '')}. "
            "`detsan check` shows the dataset's problems."
        ) from error


def _inside(finding: Finding, root: Path) -> Finding:
    if not (place := finding.location):
        return finding
    return replace(
        finding, location=replace(place, file=os.path.relpath(place.file, root)), evidence={}
    )


@dataclass(frozen=True)
class _Provenance:
    """Traces places in the temporary copies back to the source, relative to its root."""

    source: Dataset
    copy: WorkingCopy  # the repaired one
    stage: ConvertedCopy | None  # the COCO files that were copied, if the source has no editor

    def of_source_change(self, change: Change) -> Change:
        return replace(change, location=self._relative(change.location))

    def of_repair(self, change: Change) -> Change:
        if not (stage := self.stage):
            return change

        def original(staged_file: str | None) -> str | None:
            image = stage.origins.get(staged_file or "")
            return None if image is None else self.source.images.file[image]

        if (row := stage.rows.get(change.location.record or "")) is None:
            place = Location(original(change.location.file) or ".")
        else:
            place = self._relative(self.source.locate_object(row))
        # The text that changed was that of the COCO files, which the user never sees.
        return replace(change, location=place, image=original(change.image), differences=())

    def of_conversion(self, change: Change) -> Change:
        place = self.copy.in_source(self.copy.relative(change.location))
        return self.of_repair(replace(change, location=place))

    def of_finding(self, finding: Finding) -> Finding:
        """Move a finding about the copy of a dataset that was not staged. Its path is whole."""
        if not finding.location:
            return finding
        place = self.copy.in_source(self.copy.relative(finding.location))
        return replace(finding, location=replace(place, file=str(self.source.root / place.file)))

    def _relative(self, place: Location) -> Location:
        return replace(place, file=Path(os.path.relpath(place.file, self.source.root)).as_posix())
