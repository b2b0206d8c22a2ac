"""Rules for what pycocotools requires of a COCO file. detsan's training requires none of it."""

from collections.abc import Iterator

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.table import NO_ID, Field
from detsan.detection.arrays import Integers
from detsan.detection.targets import Defect


def check_records(dataset: Dataset) -> Iterator[Fault]:
    if dataset.format != "coco":
        return
    objects = dataset.objects
    for lacks in np.unique(objects.lacks[objects.lacks > 0]).tolist():
        yield _missing_fields(np.flatnonzero(objects.lacks == lacks), Field(lacks))
    yield _missing_sizes(dataset)
    for source in range(len(dataset.sources)):
        rows = np.flatnonzero((objects.source == source) & (objects.id != NO_ID))
        yield _repeated_ids(dataset, rows)
        zero = Defect(
            "id-unsafe", rows[objects.id[rows] == 0][:1], lambda _: "an annotation has id 0"
        )
        yield Fault(zero, "objects")


def _missing_fields(rows: Integers, fields: Field) -> Fault:
    names = [name.lower() for name, field in Field.__members__.items() if field in fields]
    defect = Defect(
        "annotation-missing",
        rows,
        lambda _: f"an annotation has no {' and no '.join(names)}",
        why="pycocotools raises a KeyError on it, often only when evaluation first runs.",
        help=f"Give every annotation its {' and '.join(names)}.",
    )
    return Fault(defect, "objects", left_out=False, one_cause=True)


def _missing_sizes(dataset: Dataset) -> Fault:
    """Report images with no declared size.

    Images without objects are skipped: their size is never used, and Label Studio omits it.
    """
    rows = np.flatnonzero(np.isnan(dataset.images.declared_size_hw[:, 0]))
    defect = Defect(
        "annotation-missing",
        rows[np.isin(rows, dataset.objects.image)],
        lambda _: "an image's record has no width and height",
        why="pycocotools needs them to draw masks, and most loaders need them to scale boxes.",
        help="Give every image its width and height.",
    )
    return Fault(defect, "images", left_out=False, one_cause=True)


def _repeated_ids(dataset: Dataset, rows: Integers) -> Fault:
    """Report the objects of one file whose annotation id was already used."""
    objects, ids = dataset.objects, np.sort(dataset.objects.id[rows])
    rows = rows[np.isin(objects.id[rows], ids[1:][ids[1:] == ids[:-1]])]
    rows = rows[np.argsort(objects.position[rows])]
    repeated, firsts = np.unique(objects.id[rows], return_index=True)

    def describe(row: int) -> str:
        first = rows[firsts[np.searchsorted(repeated, objects.id[row])]]
        image = dataset.images.file[objects.image[first]]
        return f"the annotation id {objects.id[row]} is already used by an object in {image}"

    defect = Defect("id-duplicate", np.sort(np.delete(rows, firsts)), describe)
    return Fault(defect, "objects", left_out=False)
