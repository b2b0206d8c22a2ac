"""Repairs a dataset in a temporary folder of links, and writes the result in another format.

A format with no editor is first written as COCO, faults included, and repaired as that.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from detsan.datasets import Dataset, read_dataset
from detsan.datasets.check import inspect
from detsan.datasets.check.faults import condense
from detsan.datasets.fix.changes import CHANGE_LIST, Change, Repair, change_list
from detsan.datasets.fix.conversion.coco import note_special_images, write_coco
from detsan.datasets.fix.conversion.output import Output
from detsan.datasets.fix.conversion.provenance import Provenance
from detsan.datasets.fix.conversion.yolo import write_yolo
from detsan.datasets.fix.destination import check_destination, output_folder
from detsan.datasets.fix.formats import EDITORS
from detsan.datasets.fix.repair import RepairJob, failure, repair_links
from detsan.datasets.fix.working_copy import ENCODING_RULE
from detsan.datasets.images.failures import MachineError
from detsan.errors import DetsanError
from detsan.findings import Finding
from detsan.findings.rules import GROUPS
from detsan.formats import WritableFormat

_WRITERS: dict[WritableFormat, Callable[[Output], None]] = {"coco": write_coco, "yolo": write_yolo}
_OTHER_FIELDS = (
    "only images, splits, classes, boxes, masks and keypoints are written; any attributes, tags, "
    "ids and other files stay in the source"
)
# What only Ultralytics refuses in the source needs no repair, since the writers make new files.
_YOLO_ONLY = (*(rule.name for rule in GROUPS["YOLO datasets"]), "keypoint-outside-image")


def convert(job: RepairJob, to: WritableFormat, out: Path | None) -> Repair:
    """Write the repaired dataset to `out`, or with no `out` only return what would change."""
    _require_known_encodings(job)
    try:
        with TemporaryDirectory(prefix="detsan-") as scratch:
            if out is None:
                return _convert(job, to, Path(scratch), None)
            check_destination(out, [job.dataset.root])
            with output_folder(out) as root:
                repair = _convert(job, to, Path(scratch), root)
                (root / CHANGE_LIST).write_bytes(change_list(repair.changes, repair.summary))
            return repair
    except OSError as error:
        raise failure(error, f"cannot convert {job.path}") from error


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
        stage = Output(inspect(source, "decode", job.progress), scratch / "coco", link=True)
        write_coco(stage)
        job = replace(job, path=stage.root, dataset=_read_back(stage, "coco"), masks=None, to=None)
    repair, context = repair_links(
        replace(job, policy=replace(job.policy, ignore=(*job.policy.ignore, *_YOLO_ONLY))),
        scratch / "repaired" / (source.name or "copy"),
    )
    inspection, editor = context.inspection, context.editor
    output = Output(inspection, out or scratch / "converted", link=out is None, editor=editor)
    _WRITERS[to](output)
    if to == "coco":
        note_special_images(output)
    output.note_dataset(f"write the dataset as {to.upper()}", _OTHER_FIELDS)
    written = _read_back(output, to)
    if source.traits.class_ids and source.category_ids != written.category_ids:
        reason = f"they keep their order and names, and start at {written.category_ids[0]}"
        output.note_dataset("renumber the classes", reason)

    provenance = Provenance(source, editor.copy, stage)
    changes += map(provenance.of_source_change, stage.changes if stage else ())
    # Paths were corrected only so that the temporary copy could be read.
    changes += [provenance.of_repair(c) for c in repair.changes if c.rule != "path-not-portable"]
    changes += map(provenance.of_conversion, output.changes)
    # Records that could not be read are not in the copy, so checking it would not show them.
    unread = source.findings if stage else map(provenance.of_finding, _unread(inspection.dataset))
    left = inspect(written, "decode", job.progress).findings()
    if out is None:  # the preview's folder will be gone
        left = tuple(_inside(finding, output.root) for finding in left)
    summary = {
        "images_before": len(source.images),
        "objects_before": len(source.objects),
        "images_after": len(written.images),
        "objects_after": len(written.objects),
    }
    findings = condense(job.policy.apply([*unread, *left]))
    return Repair(tuple(changes), findings, repair.guessable, summary)


def _unread(dataset: Dataset) -> list[Finding]:
    """Return the findings about records and keypoints that could not be written."""
    about_keypoints = ("target-count-mismatch", "keypoint-units")
    return [*dataset.findings, *(f for f in dataset.compatibility if f.rule in about_keypoints)]


def _read_back(output: Output, format: WritableFormat) -> Dataset:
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
