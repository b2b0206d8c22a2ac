"""Applies every rule that can be checked from a dataset's files."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from detsan.datasets import Dataset, PixelConversion
from detsan.datasets.check import classes, coco_eval
from detsan.datasets.check.duplicates import find_twins
from detsan.datasets.check.faults import Fault, Purpose, condense
from detsan.datasets.check.images import annotated_sizes, check_images
from detsan.datasets.check.leaks import find_leaks
from detsan.datasets.check.objects import check_annotations
from detsan.datasets.check.probes import ImageDepth, Progress, probe_images
from detsan.datasets.check.similar import SimilarImages
from detsan.datasets.check.twin_search import TwinSearch
from detsan.datasets.check.ultralytics import skipped_images
from detsan.datasets.pixels import DEFAULT_CONVERSION
from detsan.detection.targets.objects import Floats, Integers, Objects
from detsan.findings import Finding


@dataclass(frozen=True)
class Inspection:
    """The problems in a dataset, by row of its image and object tables."""

    dataset: Dataset
    faults: tuple[Fault, ...]  # each has at least one row
    others: tuple[Finding, ...]  # about unreadable records, or about a whole file or class
    image_size_hw: Floats  # (M, 2) of the image that was annotated; NaN if unknown
    loaded_size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where the file was not read
    twin_groups: Integers  # (M,) equal for the images of a split that show one picture

    def findings(self) -> tuple[Finding, ...]:
        """Return the findings, errors first, with the repeats of one cause merged."""
        of_rows = (fault.findings(self.dataset) for fault in self.faults)
        return condense(chain(self.others, *of_rows))

    def objects(self) -> Objects:
        """Return every box with its image size, which gives its corners in pixels."""
        table, convention = self.dataset.objects, self.dataset.convention
        return Objects(table.boxes, table.image, self.image_size_hw, convention)


def inspect(
    dataset: Dataset,
    images: ImageDepth = "decode",
    progress: Progress | None = None,
    *,
    purpose: Purpose = "any",
    conversion: PixelConversion = DEFAULT_CONVERSION,
) -> Inspection:
    """Check a dataset. If `purpose` is "boxes" or "masks", run only the rules for training."""
    probes = probe_images(dataset, images, conversion, progress)
    with np.errstate(all="ignore"), SimilarImages(dataset, probes) as similar:
        search = TwinSearch(dataset, probes, similar)
        size_hw = annotated_sizes(dataset, probes.size_hw)
        twins = find_twins(dataset, search, size_hw)
        faults = [
            *check_images(dataset, probes),
            *check_annotations(dataset, size_hw, purpose),
            *find_leaks(dataset, search, purpose),
            *twins.faults,
        ]
    variants = classes.find_variants(dataset)
    faults += classes.misspelled(dataset, variants)
    others = [*dataset.findings, *classes.missing_from_splits(dataset, variants)]
    if purpose == "any":
        faults += coco_eval.check_records(dataset)
        faults += skipped_images(dataset, probes.size_hw)
        others += dataset.compatibility
    found = tuple(fault for fault in faults if len(fault.defect.rows))
    return Inspection(dataset, found, tuple(others), size_hw, probes.size_hw, twins.groups)
