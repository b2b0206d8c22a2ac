"""`detsan.check` and `detsan.fix`: finding and repairing the problems in a dataset."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from detsan import notebooks
from detsan.api.extras import require_train_extra
from detsan.api.notebook import unwatched
from detsan.datasets import Channels, Format, MaskReading, PixelConversion, read_dataset
from detsan.datasets.check import ImageDepth, inspect
from detsan.datasets.check.classes import count_objects
from detsan.datasets.check.faults import condense, severity_rank
from detsan.datasets.check.scoring import score_predictions
from detsan.datasets.check.suppressions import Suppressions
from detsan.datasets.prediction_files import read_predictions
from detsan.datasets.results import Results
from detsan.datasets.results.review_file import require_review_file, write_review
from detsan.datasets.text import InvalidSyntaxError
from detsan.detection.boxes import BOX_FORMATS, BoxFormat
from detsan.errors import DetsanError
from detsan.findings import Finding, Policy, Report, counted
from detsan.findings.policy import load_config
from detsan.findings.wording import require_choice
from detsan.formats import WritableFormat
from detsan.overwriting import PAGE, OutputKind, require_replaceable
from detsan.progress import counting

if TYPE_CHECKING:
    from detsan.datasets.check.page import Content
    from detsan.datasets.fix import Repair
    from detsan.sanitizer.dataset_scan.scan import DatasetScan


_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_MAX_CARDS_IN_RESULTS = 24
_MAX_CARDS_IN_NOTEBOOK, _MAX_PICTURES_PER_FINDING = 24, 2
_NOT_SEEN: dict[ImageDepth, list[str]] = {
    "decode": [],
    "headers": ["the images' pixels, so truncated files and re-encoded copies are not found"],
    "none": ["the image files"],
}


@dataclass(frozen=True)
class _Outcome:
    findings: list[Finding]
    summary: dict[str, Any]
    root: Path
    content: Callable[..., "Content"]  # of the HTML page; built only if the page is requested
    is_full_check: bool = True  # a partial check cannot tell that a suppression is unused
    results: Results | None = None  # of predictions
    conversion: PixelConversion | None = None  # None if no image may be opened

    def findings_with_pictures(self) -> list[Finding]:
        cards = self.content(max_cards=_MAX_CARDS_IN_NOTEBOOK, with_samples=False).cards

        def pictures_of(finding: Finding) -> tuple[str, ...]:
            shown = (
                card
                for card in cards
                for each in card.findings
                if each.rule == finding.rule and set(each.samples[:1]) & set(finding.samples)
            )
            urls = (each for card in shown for each in card.pictures if isinstance(each, str))
            return tuple(dict.fromkeys(urls))[:_MAX_PICTURES_PER_FINDING]

        return [replace(finding, pictures=pictures_of(finding)) for finding in self.findings]

    def write_page(self, path: Path, report: Report, coverage: str) -> None:
        from detsan.datasets.check.page import write_page
        from detsan.datasets.results.page import Gallery, PageHead, write_results

        if self.results is None:
            write_page(path, report, self.content(), coverage, self.root)
            return
        cards = self.content(max_cards=_MAX_CARDS_IN_RESULTS, with_samples=False).cards
        flagged = Gallery("flagged", "Images with findings", "objects with problems are red", cards)
        title = Path(self.summary["predictions"]["file"]).name
        about = PageHead("check", title, coverage, report.findings)
        write_results(path, self.results, about, self.conversion, galleries=[flagged])


@unwatched()
def check(
    dataset: Any,
    *,
    format: Format | None = None,
    masks: MaskReading | None = None,
    channels: Channels | None = None,
    images: ImageDepth = "decode",
    model: Any = None,
    num_classes: int | None = None,
    box_format: BoxFormat | None = None,
    draws: int = 3,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    suppressions: str | Path | None = None,
    write_suppressions: bool = False,
    html: str | Path | None = None,
    predictions: str | Path | Sequence[str | Path] | None = None,
    review: str | Path | None = None,
) -> Report:
    """Find the problems in a dataset. Only a progress bar is printed.

    Args:
        dataset: A folder, an annotation file, a torch Dataset, or "module:factory" for one.
        format, masks: How to read the files, if that cannot be detected.
        channels: The image channels to read, counted from 0: 1, or (2, 1, 0).
        images: "decode" every image file, read only their "headers", or open "none".
        model: For a Dataset, the model whose classes and conventions it must match.
        num_classes, box_format: For a Dataset, if neither it nor the model gives them.
        draws: How many times each sample of a Dataset goes through its transforms.
        suppressions: A file that lists findings to skip. With `write_suppressions`, it is updated
            to cover all the current errors and warnings.
        html: Where to write a page that shows the images with findings, and some without.
            With predictions, it shows the results.
        predictions: A COCO results file, a predictions.json or a folder of YOLO text files. They
            are scored against the dataset's files, and checked for the causes of a low AP. Of
            a pair, the second is scored, and compared with the first.
        review: A .csv or .json file for the labels that the predictions put in doubt.
    """
    require_choice("images", images, get_args(ImageDepth))
    if box_format is not None:
        require_choice("box_format", box_format, BOX_FORMATS)
    files = [predictions] if isinstance(predictions, str | os.PathLike) else [*(predictions or ())]
    if len(files) > 2:
        raise DetsanError(f"give one file of predictions, or two to compare, not {len(files)}")
    if html:
        require_replaceable(html, PAGE, [dataset, *files, suppressions])
    if review:
        if not files:
            raise DetsanError("a model's predictions review the labels: add --predictions FILE")
        require_review_file(review, [dataset, *files, suppressions, html])
    policy = load_config().policy(select, ignore)
    accepted = _read_suppressions(suppressions, write_suppressions, dataset)

    if isinstance(dataset, str | os.PathLike) and not _is_reference(dataset):
        if model is not None or num_classes is not None or box_format is not None:
            raise DetsanError("a model, a class count or a box format is only for a torch Dataset")
        conversion = PixelConversion().with_channels(channels)
        outcome = _check_files(dataset, format, masks, conversion, images, files, policy, accepted)
    elif files:
        raise DetsanError("predictions are scored against a dataset's files, not a torch Dataset")
    elif channels is not None:
        raise DetsanError("channels are chosen from image files; a torch Dataset loads its own")
    else:
        require_train_extra("checking a torch Dataset", ("torch",))
        from detsan.sanitizer.dataset_scan.scan import DatasetScan, ScanOptions

        is_drawn = html is not None or notebooks.can_display()
        request = ScanOptions(model, num_classes, box_format, draws, pictures=is_drawn)
        outcome = _check_samples(DatasetScan(dataset, request), policy, accepted)

    report = Report(outcome.findings, outcome.summary | {"suppressed": accepted.count})
    unused = accepted.unused(policy) if outcome.is_full_check else []
    if write_suppressions:
        written = accepted.write(report.findings, outcome.root, unused)
        report.summary["suppressions_written"] = written
    elif outcome.is_full_check:
        report.summary["unused_suppressions"] = [{"rule": e.rule, "file": e.file} for e in unused]
    if html:
        outcome.write_page(Path(html), report, coverage_line(report))
    if report.findings and notebooks.can_display():
        report.findings = outcome.findings_with_pictures()
    if review and outcome.results:
        write_review(Path(review), outcome.results)
    return report


def coverage_line(report: Report) -> str:
    summary = report.summary
    line = (
        f"checked {counted(summary['images'], 'image')} and {counted(summary['objects'], 'object')}"
    )
    if "draws" in summary:
        line += f", in {counted(summary['draws'], 'draw')} each"
    else:
        splits = ", ".join(f"{name} {size:,}" for name, size in summary["splits"].items())
        line += f" ({summary['format']}: {splits})" if splits else ""
    if summary["suppressed"]:
        line += f"; {summary['suppressed']:,} suppressed"
    if summary.get("assumed"):
        line += f". Assumed: {'; '.join(summary['assumed'])}"
    return f"{line}. Not seen: {'; '.join(summary['not_seen'])}" if summary["not_seen"] else line


def _read_suppressions(file: str | Path | None, will_write: bool, dataset: Any) -> Suppressions:
    if not file:
        if will_write:
            raise DetsanError("say which file to write, with --suppressions FILE")
        return Suppressions()
    path = Path(file)
    if will_write and not (path.is_file() and path.stat().st_size):
        require_replaceable(path, OutputKind("the suppressions", lambda _: False), [dataset])
        return Suppressions(path)
    return Suppressions.read(path)  # which refuses any other file


def _check_files(
    path: Any,
    format: Format | None,
    masks: MaskReading | None,
    conversion: PixelConversion,
    images: ImageDepth,
    predictions: Sequence[str | Path],
    policy: Policy,
    accepted: Suppressions,
) -> _Outcome:
    predicted = list(map(read_predictions, predictions))
    try:
        dataset = read_dataset(path, format, masks, every_version=True)
    except InvalidSyntaxError as error:
        return _unreadable_outcome(error, policy)
    with counting("images") as progress:
        inspection = accepted.filter_inspection(
            inspect(dataset, images, progress, conversion=conversion)
        )
    summary: dict[str, Any] = {
        "format": dataset.format,
        "images": len(dataset.images),
        "objects": len(dataset.objects),
        "classes": len(dataset.class_names),
        "objects_per_class": count_objects(dataset),
        "splits": {name: len(rows) for name, rows in dataset.splits.items()},
        "not_seen": list(_NOT_SEEN[images]),
    }

    def content(**limits: Any) -> "Content":
        from detsan.datasets.check.page import content_of

        return content_of(inspection, policy, conversion, images != "none", **limits)

    findings, results = sorted(policy.apply(inspection.findings()), key=severity_rank), None
    if predicted:  # last, where they are seen
        scoring = score_predictions(inspection, *predicted[::-1])
        findings += policy.apply(accepted.filter_findings(scoring.findings, dataset.root))
        results = scoring.results
        summary |= {"predictions": scoring.summary, "analysis": results.summary}
        summary["not_seen"] += scoring.not_seen
    readable = None if images == "none" else conversion
    return _Outcome(findings, summary, dataset.root, content, images == "decode", results, readable)


def _unreadable_outcome(error: InvalidSyntaxError, policy: Policy) -> _Outcome:
    """Report that no annotation file could be parsed. Raise if the policy would let this pass."""
    from detsan.datasets.check.page import Content

    findings = policy.apply([error.finding()])
    if not Report(findings).errors:
        raise error
    summary: dict[str, Any]
    summary = {"format": error.format, "images": 0, "objects": 0, "classes": 0, "splits": {}}
    summary["not_seen"] = ["the whole dataset"]
    content = partial(Content, error.path.name)
    return _Outcome(findings, summary, error.path.parent, content, is_full_check=False)


def _check_samples(scan: "DatasetScan", policy: Policy, accepted: Suppressions) -> _Outcome:
    with counting("draws") as progress:
        findings = policy.apply(accepted.filter_findings(scan.run(progress), Path()))
    content = partial(scan.content, findings)
    return _Outcome(list(condense(findings)), scan.summary(), Path.cwd(), content)


def _is_reference(name: Any) -> bool:
    return isinstance(name, str) and bool(_REFERENCE.fullmatch(name)) and not os.path.exists(name)


@unwatched()
def fix(
    dataset: str | Path,
    *,
    out: str | Path | None = None,
    to: WritableFormat | None = None,
    diff: bool = False,
    unsafe_fixes: bool = False,
    format: Format | None = None,
    masks: MaskReading | None = None,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
) -> "Repair":
    """Write a repaired copy of a dataset. The source is never written.

    Args:
        dataset: A folder, which is copied whole; or a COCO file, a data.yaml or a .data file,
            which is copied with the files that it uses.
        out: A new or empty folder for the copy, and its list of changes, detsan-changes.json.
        to: Write the copy as "coco" or "yolo". By default it keeps its format and layout.
        diff: Only find out what would change. Then `out` is not needed, and not written.
        unsafe_fixes: Also apply the fixes that guess, such as converting the box format.
        format, masks: How to read the files, if that cannot be detected.
        select, ignore: The rules to repair and to report.

    Returns the `changes`, and the `findings` that remain. Only a progress bar is printed.
    """
    from detsan.datasets.fix import EDITORS, RepairJob, convert, preview, write_copy

    if not isinstance(dataset, str | os.PathLike):
        raise DetsanError(
            f"only files can be repaired: give a path, not a {type(dataset).__name__}"
        )
    if not (diff or out):
        raise DetsanError("say where the copy goes with --out DIR, or preview it with --diff")
    if to is not None:
        require_choice("to", to, get_args(WritableFormat))
    policy = load_config().policy(select, ignore)
    path = Path(os.path.expanduser(dataset))
    source = read_dataset(path, format, masks, every_version=True)
    if to is None and source.format not in EDITORS:
        raise DetsanError(
            f"detsan does not write the format {source.format}. Add --to coco or --to yolo."
        )
    folder = None if diff or not out else Path(os.path.expanduser(out))
    with counting("images") as progress:
        job = RepairJob(path, source, masks, policy, unsafe_fixes, progress, to)
        if to is not None and to != source.format:
            return convert(job, to, folder)
        return write_copy(job, folder) if folder else preview(job)
