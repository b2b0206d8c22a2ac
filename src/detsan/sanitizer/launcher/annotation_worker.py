"""The process that applies the dataset rules to annotation files. It opens no image."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from detsan.datasets import Dataset, read_dataset
from detsan.datasets.check import Fault, inspect
from detsan.errors import DetsanError
from detsan.findings import Finding, Location, counted
from detsan.findings.finding import json_safe
from detsan.sanitizer.launcher.annotations import AnnotationResult, BadRecord, was_written

# The rules for records that training reads. `detsan check` also has rules for images and splits.
_RECORD_RULES = (
    *("box-", "label-", "mask-", "polygon-"),
    *("annotation-syntax", "id-dangling", "id-duplicate"),
)
# A fault is one of the whole dataset if at least this share of the objects have it.
_WHOLE_DATASET_SHARE = {
    "box-format": 0.25,
    "box-units": 0.25,
    "label-out-of-range": 0.25,
    "box-degenerate": 0.5,
    "box-outside-image": 0.5,
    "id-duplicate": 0.5,
}
_MIN_OBJECTS = 3  # fewer are single records, even in a tiny dataset
_MIN_SHIFTED_SHARE = 0.1  # of the size of an average class
_MAX_RECORDS_PER_RULE = 2000


def main() -> None:
    """Answer each request on stdin with a line of JSON, or null if it is no detection dataset."""
    answers, sys.stdout = sys.stdout, sys.stderr  # in case a library prints
    for line in sys.stdin:
        source, run_start = json.loads(line)
        result = check(Path(source), run_start)
        print(json.dumps(msgspec.to_builtins(result, enc_hook=json_safe)), file=answers, flush=True)


def check(source: Path, run_start: float) -> AnnotationResult | None:
    try:
        dataset = read_dataset(source, "coco" if source.suffix == ".json" else "yolo")
    except DetsanError:
        return None
    files = [dataset.root / file for file in dataset.sources]
    unreadable = sum(finding.rule == "annotation-syntax" for finding in dataset.findings)
    # If most records cannot be read, the script has a format of its own.
    if unreadable >= len(dataset.objects) or any(was_written(file, run_start) for file in files):
        return None

    inspection = inspect(dataset, images="none")
    warnings, records, counts = [], [], Counter[str]()
    for fault in inspection.faults:
        rule, rows = fault.defect.rule, fault.defect.rows
        if not _is_about_records(_finding(dataset, fault, rows[0])):
            continue
        if warning := _shifted_classes(dataset, fault) or _whole_dataset(dataset, fault):
            warnings.append(_as_warning(warning, source))
        else:
            counts[rule] += len(rows)
            records += [_finding(dataset, fault, row) for row in rows[:_MAX_RECORDS_PER_RULE]]
    for finding in filter(_is_about_records, inspection.others):
        counts[finding.rule] += 1
        if counts[finding.rule] <= _MAX_RECORDS_PER_RULE:
            records.append(finding)
    folders = {file.parent for file in files} if dataset.format == "yolo" else set()
    real_folders = sorted(map(os.path.realpath, folders))
    return AnnotationResult(
        str(source), real_folders, warnings, list(_records(dataset, records)), dict(counts)
    )


def _finding(dataset: Dataset, fault: Fault, row: int) -> Finding:
    """Return the finding for one row, without the words on what `detsan train` would do with it."""
    return replace(fault.finding(dataset, row), message=fault.defect.describe(row))


def _is_about_records(finding: Finding) -> bool:
    return finding.rule.startswith(_RECORD_RULES) and finding.severity != "note"


def _shifted_classes(dataset: Dataset, fault: Fault) -> Finding | None:
    """Return a finding if every object's class is declared once its id is moved by one."""
    ids, rows = dataset.category_ids, fault.defect.rows
    if fault.defect.rule != "label-out-of-range" or not ids:
        return None
    if len(rows) < max(2, _MIN_SHIFTED_SHARE * len(dataset.objects) / len(ids)):
        return None
    used = np.unique(dataset.objects.category_id)
    for shift, advice in ((1, "Subtract 1 from"), (-1, "Add 1 to")):
        if np.isin(used - shift, ids).all():
            return replace(
                _finding(dataset, fault, rows[0]),
                message=f"the class ids are shifted by one: the objects have {used[0]} to "
                f"{used[-1]}, but the classes are {ids[0]} to {ids[-1]}",
                certainty="likely",
                why="Every object then has the wrong class, and one id has no class at all.",
                help=f"{advice} the class id of every object.",
            )
    return None


def _whole_dataset(dataset: Dataset, fault: Fault) -> Finding | None:
    rule, rows, total = fault.defect.rule, fault.defect.rows, len(dataset.objects)
    share = _WHOLE_DATASET_SHARE.get(rule)
    if not share or fault.table != "objects" or len(rows) < max(_MIN_OBJECTS, share * total):
        return None
    # Some trainers add landmarks to a YOLO row. They are read as a polygon, with a wrong box.
    has_long_rows = dataset.format == "yolo" and dataset.objects.has_mask[rows].any()
    if has_long_rows and rule not in ("box-units", "label-out-of-range"):
        return None
    finding = _finding(dataset, fault, rows[0])
    extent = f"This is true of {len(rows):,} of the {counted(total, 'object')}."
    return replace(finding, notes=(extent,))


def _as_warning(finding: Finding, source: Path) -> Finding:
    caveat = (
        f"This was found in {Location(str(source)).nearby()}, not in a batch. "
        "If your loader corrects it, pass --no-check-annotations."
    )
    return replace(finding, severity="warning", samples=(), notes=(*finding.notes, caveat))


def _records(dataset: Dataset, findings: list[Finding]) -> Iterator[BadRecord]:
    for finding in findings:
        file = finding.samples[0].file if finding.samples else None
        image = str(dataset.root / file) if file else ""
        if dataset.format == "coco" and not os.path.exists(image):
            image = os.path.basename(image)  # the script finds its images somewhere else
        location = finding.location or Location(str(dataset.root))
        yield BadRecord(finding.rule, finding.message, location, image)
