"""What judging a dataset gives."""

from dataclasses import dataclass

from detsan.findings import Finding
from detsan.targets.objects import Flags, Floats, Integers


@dataclass(frozen=True)
class Verdict:
    """A dataset's findings, and what is left to train on. Rows are those of its tables."""

    findings: tuple[Finding, ...]  # errors first
    usable_images: Flags  # (M,)
    usable_objects: Flags  # (N,) False in an unusable image too; crowds are usable, as crowds
    image_size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where it cannot be read
    boxes_xyxy: Floats  # (N, 4) in those pixels, clipped to the image; usable ones have an area

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings that are more than notes: what a strict run refuses."""
        return tuple(finding for finding in self.findings if finding.severity != "note")
