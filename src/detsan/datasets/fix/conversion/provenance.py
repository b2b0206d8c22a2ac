"""Traces places in the temporary copies back to the files that the user has."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from detsan.datasets import Dataset
from detsan.datasets.fix.changes import Change
from detsan.datasets.fix.conversion.output import Output
from detsan.datasets.fix.working_copy import WorkingCopy
from detsan.findings import Finding, Location


@dataclass(frozen=True)
class Provenance:
    """Each method returns its argument with places in the source, relative to its root."""

    source: Dataset
    copy: WorkingCopy  # the repaired one
    stage: Output | None  # the COCO files that were copied, if the source has no editor

    def of_source_change(self, change: Change) -> Change:
        return replace(change, location=self._relative(change.location))

    def of_repair(self, change: Change) -> Change:
        if not self.stage:
            return change
        # The text that changed was that of the COCO files, which the user never sees.
        image = change.image and self._image(change.image)
        return replace(
            change, location=self._unstaged(change.location), image=image, differences=()
        )

    def of_conversion(self, change: Change) -> Change:
        place = self.copy.in_source(self.copy.relative(change.location))
        return self.of_repair(replace(change, location=place))

    def of_finding(self, finding: Finding) -> Finding:
        """Move a finding about the copy of a dataset that was not staged. Its path is whole."""
        if not finding.location:
            return finding
        place = self.copy.in_source(self.copy.relative(finding.location))
        return replace(finding, location=replace(place, file=str(self.source.root / place.file)))

    def _unstaged(self, place: Location) -> Location:
        if place.record and place.record.startswith("annotation "):
            row = int(place.record.removeprefix("annotation ")) - 1
            return self._relative(self.source.locate_object(row))
        return Location(self._image(place.file) or ".")

    def _image(self, staged_file: str) -> str | None:
        assert self.stage is not None
        image = self.stage.origins.get(staged_file)
        return None if image is None else self.source.images.file[image]

    def _relative(self, place: Location) -> Location:
        return replace(place, file=Path(os.path.relpath(place.file, self.source.root)).as_posix())
