"""Checks the annotation files that the watched script opens, while it trains.

The watched processes note the files that they read (`runtime/opened_files.py`). The checker picks
out the annotations, and gives them to a process of low priority (`annotation_worker.py`), so that
nothing waits for them.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from detsan.decoding import decode
from detsan.findings import Finding, Location, Policy, Report, counted
from detsan.findings.coverage import name_sources
from detsan.sanitizer.launcher.workers import Worker
from detsan.sanitizer.runtime.journal import read_opened
from detsan.sanitizer.runtime.opened_files import Candidates
from detsan.sanitizer.runtime.shared_folder import SharedFolder

CAUSE = "annotation"  # the key of a finding's evidence that names the record behind it

_EXAMPLES = 3
_IMAGES_OR_LABELS = re.compile(r"(jpeg|png)?(images?|imgs?)|labels?", re.IGNORECASE)
_BAD_INDEX = ("label-out-of-range", "box-center-on-edge", "box-outside-image")
_BAD_NUMBER = ("box-degenerate", "box-not-finite")
# For a rule of the run, the other rules whose records can cause it.
_CAUSES = {
    "index-out-of-bounds": _BAD_INDEX,
    "index-negative": _BAD_INDEX,
    "non-finite-value": _BAD_NUMBER,
    "non-finite-gradient": _BAD_NUMBER,
    "box-degenerate": ("box-outside-image", "polygon-degenerate", "mask-empty"),
    "box-center-on-edge": ("box-outside-image",),
    "box-outside-image": ("box-center-on-edge", "box-units"),
    "mask-empty": ("polygon-degenerate",),
    "uncaught-exception": ("annotation-syntax", "polygon-degenerate", *_BAD_INDEX, *_BAD_NUMBER),
}
_POLL_S = 0.05
_FINISH_S = 2.0  # the longest wait after the command has ended
_IDLE_S = 10.0  # starting a worker costs more than most checks, so it waits for the next file
_MAX_DATASETS = 32  # in one run
_HEAD_BYTES = 2**20  # a long list of class names may come before the splits
_COCO_SECTION = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_CLASSES_KEY = re.compile(r"^(names|nc)[ \t]*:|^classes[ \t]*=", re.MULTILINE)
# A training config has such a key too, but with more keys under it, or with true or false.
_SPLIT_KEY = re.compile(r"^(train|val|valid)[ \t]*[:=]([ \t]*[^\s#{]|[^\n]*\n\s*- )", re.MULTILINE)
_LABEL_ROW = re.compile(r"\d+(\.0*(e\+0+)?)?(\s+[-+]?[\d.]+(e[-+]?\d+)?){4}", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"labels?", re.IGNORECASE)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".JPG", ".PNG")


@dataclass(frozen=True)
class BadRecord:
    """One faulty annotation, or one line of a label file."""

    rule: str
    message: str
    location: Location
    image: str  # its path, or only its name if the folder is unknown; "" if it has no image

    def __str__(self) -> str:
        return f"{self.location.nearby()}: {self.message}"


@dataclass(frozen=True)
class AnnotationResult:
    """What the worker has found in one dataset."""

    source: str  # the file or folder that was checked
    label_folders: list[str]  # the real paths of the folders whose label files were read
    warnings: list[Finding]  # about the whole dataset
    records: list[BadRecord]  # only the first ones of each rule
    counts: dict[str, int]  # of all the bad records, by rule


def add_to_report(
    report: Report,
    results: Sequence[AnnotationResult],
    policy: Policy,
    earlier: Sequence[AnnotationResult] = (),
) -> None:
    """Give the run's findings their causes, then add the warnings and the note.

    The `earlier` results have been reported, and serve only as causes.
    """
    records = [record for result in (*results, *earlier) for record in result.records]
    causes = set()
    for position, finding in enumerate(report.findings):
        if cause := _find_cause(finding, records):
            causes.add(cause)
            report.findings[position] = _with_cause(finding, cause)
    report.findings += warnings_of(results, policy)
    if note := _note(results, causes, policy):
        report.findings.append(note)
    report.summary["annotations"] = [_nearby(result.source) for result in results]


def warnings_of(results: Sequence[AnnotationResult], policy: Policy) -> list[Finding]:
    warnings = policy.apply(warning for result in results for warning in result.warnings)
    return [replace(w, location=w.location and w.location.nearby()) for w in warnings]


def _nearby(path: str | PurePath) -> str:
    return Location(str(path)).nearby().file


def _find_cause(finding: Finding, records: Sequence[BadRecord]) -> BadRecord | None:
    """Return the record that probably caused a finding of the run.

    It must be in the finding's image, and of a kind that can cause the finding. If the image is
    unknown, it must be the only record that breaks the finding's own rule.
    """
    same_rule = [record for record in records if record.rule == finding.rule]
    images = [_image_key(sample.file) for sample in finding.samples if sample.file]
    if not images:
        return same_rule[0] if len(same_rule) == 1 and finding.samples else None
    related = [record for record in records if record.rule in _CAUSES.get(finding.rule, ())]
    for record in same_rule + related:
        key = _image_key(record.image)
        if key and any(all(a == b for a, b in zip(key, image, strict=False)) for image in images):
            return record
    return None


def _with_cause(finding: Finding, record: BadRecord) -> Finding:
    return replace(
        finding,
        notes=(*finding.notes, f"The likely cause is in the annotations, at {record}."),
        evidence={**finding.evidence, CAUSE: str(record)},
    )


def _note(
    results: Sequence[AnnotationResult], causes: set[BadRecord], policy: Policy
) -> Finding | None:
    """Return one note for all the bad records, except the `causes` of other findings."""
    counts = sum((Counter(result.counts) for result in results), Counter[str]())
    counts -= Counter(record.rule for record in causes)
    ranked = {rule: count for rule, count in counts.most_common() if policy.wants(rule)}
    records = [r for result in results for r in result.records if r not in causes]
    by_rule = [[record for record in records if record.rule == rule] for rule in ranked]
    # One example of each rule comes before a second example of any.
    examples = [group[n] for n in range(_EXAMPLES) for group in by_rule if n < len(group)]
    if not examples:
        return None
    first = examples[0]
    source = next(result.source for result in results if first in result.records)
    kinds = ", ".join(f"{count:,} {rule}" for rule, count in ranked.items())
    return Finding(
        first.rule,
        f"the annotations have {counted(sum(ranked.values()), 'fault')} in single records: {kinds}",
        severity="note",
        location=first.location.nearby(),
        notes=tuple(map(str, examples[:_EXAMPLES])),
        why="Your loader may skip these records. No finding of this run was traced to them.",
        help=f"To list them, run `detsan check {_nearby(source)}`.",
        evidence={"records": ranked},
    )


def _image_key(path: str) -> tuple[str, ...]:
    """Return an image's stem, then its nearest folder that is not just called images or labels."""
    if not path:
        return ()
    folders = [part for part in PurePath(path).parent.parts if part != ".."]
    named = [folder for folder in folders if not _IMAGES_OR_LABELS.fullmatch(folder)]
    return (PurePath(path).stem, *named[-1:])


class AnnotationChecker:
    """Checks each dataset that the watched processes open, once. Create it before they start."""

    def __init__(self, folder: SharedFolder, is_guest: bool = False) -> None:
        self._folder, self._is_guest = folder, is_guest
        self.results: list[AnnotationResult] = []
        self.earlier: list[AnnotationResult] = []  # from before `begin_anew`
        self.begin_anew()
        self._candidates = Candidates()
        self._sizes: dict[Path, int] = {}
        self._sources: set[str] = set()
        self._waiting: list[Path] = []
        self._asked: Path | None = None  # what the worker is checking
        self._failed: list[Path] = []
        self._checks_left = _MAX_DATASETS
        self._idle_since = 0.0
        self._worker: Worker | None = None

    def begin_anew(self) -> None:
        """Set the results aside. From now on, a file that is written is the script's own output."""
        self.earlier, self.results = [*self.results, *self.earlier], []
        self._has_new_source = False
        self._folder.mark_alive()
        self._run_start = self._folder.path.stat().st_mtime  # by the file system's clock

    def take_over(self, other: "AnnotationChecker") -> None:
        """Check no dataset again that another checker has finished."""
        unfinished = filter(None, [other._asked, *other._waiting])
        self._sources = other._sources - set(map(os.path.realpath, unfinished))
        self.earlier = [*other.results, *other.earlier]

    def poll(self) -> bool:
        """Take the worker's answer, and ask for the next. Returns whether nothing is left to do."""
        try:
            self._take_answer()
            self._find_sources()
            self._ask()
        except (OSError, ValueError):  # the worker has died, or cannot start
            self._failed += filter(None, [self._asked])
            self._asked = None
            self.close()
            return False
        if self._asked is None and time.monotonic() - self._idle_since > _IDLE_S:
            self.close()
        return self._asked is None

    def finish(self, wait: bool) -> None:
        """Check the last files, for a moment at most. A notebook waits only once for each."""
        deadline = time.monotonic() + _FINISH_S * wait
        while not self.poll() and self._has_new_source and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def not_seen(self) -> list[str]:
        """Return what was not checked, for the last line of the run."""
        lists = {
            "had not finished": [*filter(None, [self._asked]), *self._waiting],
            "failed": self._failed,
        }
        return [
            f"the annotations in {name_sources(paths)}, because their check {outcome}"
            for outcome, paths in lists.items()
            if paths
        ]

    def _find_sources(self) -> None:
        for file in self._new_files():
            source = _source_of(Path(file), self._run_start)
            if source and (real := os.path.realpath(source)) not in self._sources:
                self._sources.add(real)
                self._waiting.append(source)
                self._has_new_source = True
        # A config comes before label folders: it includes them, and it declares the classes.
        checked = {folder for result in self.results for folder in result.label_folders}
        waiting = [path for path in self._waiting if os.path.realpath(path) not in checked]
        self._waiting = sorted(waiting, key=os.path.isdir)

    def _new_files(self) -> Iterator[str]:
        with suppress(OSError):
            for path in sorted(self._folder.live.glob("*.opened")):
                if (size := path.stat().st_size) != self._sizes.get(path):
                    self._sizes[path] = size
                    yield from filter(self._candidates.add, read_opened(path))

    def _ask(self) -> None:
        if self._asked is None and self._waiting and self._checks_left:
            self._asked, self._checks_left = self._waiting.pop(0), self._checks_left - 1
            self._worker = self._worker or Worker(
                "launcher.annotation_worker", self._folder, is_guest=self._is_guest
            )
            self._worker.ask([str(self._asked), self._run_start])

    def _take_answer(self) -> None:
        if (
            self._asked
            and self._worker
            and (answers := self._worker.answers(AnnotationResult | None))
        ):
            self._asked, self._idle_since = None, time.monotonic()
            for result in filter(None, answers):
                self._add(result)

    def _add(self, new: AnnotationResult) -> None:
        """Add a result. It replaces the earlier results for the same label folders."""
        folders = set(new.label_folders)
        kept = [r for r in self.results if not (r.label_folders and folders >= {*r.label_folders})]
        self.results = [*kept, new]


def _source_of(file: Path, run_start: float) -> Path | None:
    """Return what to check for an opened file: a COCO file, a YOLO config, or a label folder."""
    with suppress(OSError, ValueError):
        # Reading from a named pipe would take the script's data.
        if not file.is_file() or was_written(file, run_start):
            return None
        if file.suffix in (".xml", ".csv"):
            return None
        if file.suffix == ".txt":
            return file.parent if _is_label_file(file) else None
        head = _read_head(file)
        if file.suffix == ".json":  # a file of COCO results is a list
            return file if head.startswith("{") and _COCO_SECTION.search(head) else None
        return file if _CLASSES_KEY.search(head) and _SPLIT_KEY.search(head) else None
    return None


def was_written(file: Path, run_start: float) -> bool:
    """Whether the file was written, copied or renamed during the run, by any program."""
    status = os.stat(file)
    # An unpacked archive may have modification times in the future.
    return status.st_ctime > run_start or run_start < status.st_mtime <= time.time()


def _is_label_file(file: Path) -> bool:
    """Whether it has rows of five numbers, and is in a `labels` folder or next to its image.

    Longer rows may be polygons, keypoints, tracks or predictions. Only a config can tell which.
    """
    in_labels = any(map(_LABEL_FOLDER.fullmatch, file.parent.parts[-2:]))
    if not (in_labels or any(file.with_suffix(suffix).exists() for suffix in _IMAGE_SUFFIXES)):
        return False
    first_row = _read_head(file).partition("\n")[0].strip()
    return bool(_LABEL_ROW.fullmatch(first_row)) if first_row else in_labels


def _read_head(file: Path) -> str:
    with open(file, "rb") as stream:
        return decode(stream.read(_HEAD_BYTES)).replace("\r", "\n").lstrip()
