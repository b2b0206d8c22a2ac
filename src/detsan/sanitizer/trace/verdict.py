"""Judging all the batches that a run has traced. This runs in a worker of the launcher."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from detsan.detection.boxes import points_exceed_relative
from detsan.detection.images import viewable
from detsan.findings import Certainty, Finding, Location, counted
from detsan.findings.proofs import DATA, Proof, Status
from detsan.pages.picture import Picture, PlacedMask, Shapes
from detsan.pages.raster import thumbnail
from detsan.sanitizer.recording.on_disk import load_record
from detsan.sanitizer.runtime.journal import read_opened
from detsan.sanitizer.trace import LOCK, SUFFIX, TraceResult, boxes, preprocessing
from detsan.sanitizer.trace.annotations import Annotations
from detsan.sanitizer.trace.boxes import Agreement, Fault
from detsan.sanitizer.trace.carrying import (
    READINGS,
    Placed,
    Reading,
    Source,
    find_in,
)
from detsan.sanitizer.trace.geometry import project_boxes
from detsan.sanitizer.trace.keypoints import find_keypoint_fault
from detsan.sanitizer.trace.masks import find_mask_fault
from detsan.sanitizer.trace.records import (
    LOADED,
    SERVED,
    BatchViews,
    LoadedBatch,
    TracedSample,
    View,
)

_SAMPLES_OF = {"train": "training samples", "validation": "validation samples", None: "samples"}
_PLURALS = {"box": "boxes", "mask": "masks", "keypoint": "keypoints"}
_SAMPLES_NAMED = 3
_PICTURE_SIDE = 384


@dataclass
class _Dataset:
    """The traced samples of one dataset, as loaded, as served, and as given to a module."""

    location: Location | None = None
    call: Location | None = None
    phases: set[bool] = field(default_factory=set)  # whether its batches were trained on
    traced: list[TracedSample] = field(default_factory=list)
    annotated: list[Placed] = field(default_factory=list)
    inputs: list[Placed] = field(
        default_factory=list
    )  # as a module got them, with or without boxes
    stages: tuple[list[Placed], ...] = field(default_factory=lambda: ([], [], []))
    reason: str = ""
    guessed: str | None = None  # its annotation file, if the script was not seen to open that
    given: int = 0  # samples whose batch a module got with targets, whether or not we found them

    @property
    def phase(self) -> str | None:
        return "train" if True in self.phases else "validation" if self.phases else None


@dataclass
class _Outcome:
    status: Status
    text: str
    findings: list[Finding] = field(default_factory=list)
    picture: str | None = None
    agreement: Agreement | None = None


def main(live: str, has_fixed_truth: str, is_guest: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # in case a library prints
    result = judge(Path(live), bool(has_fixed_truth), bool(is_guest))
    print(json.dumps(msgspec.to_builtins(result)), file=answers, flush=True)


def judge(live: Path, has_fixed_truth: bool, is_guest: bool = False) -> TraceResult:
    """Judge the traced batches in a run's folder.

    Args:
        has_fixed_truth: The script scores against a ground truth that it did not load.
        is_guest: Watching began inside the script, which may have read its annotations before.
    """
    with np.errstate(all="ignore"):
        datasets = sorted(_read(live, is_guest), key=lambda dataset: dataset.phase != "train")
        outcomes = [_judge(dataset) for dataset in datasets]
        validations = [
            (_random_validation(dataset), outcome.agreement)
            for dataset, outcome in zip(datasets, outcomes, strict=True)
            if dataset.phase == "validation"
        ]
    # If one of them is not random, that may be the one which is scored.
    for finding, agreement in validations if all(each for each, _ in validations) else ():
        if finding and (has_fixed_truth or (agreement and agreement.is_in_file_pixels)):
            outcomes.append(_Outcome("failed", finding.message, [finding]))
    with np.errstate(all="ignore"):
        differences = dict(_compare_preprocessing(datasets))
    outcomes += [_Outcome("failed", f.message, [f]) for f in differences.values() if f]
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    pictures = [outcome.picture for outcome in failed or outcomes if outcome.picture]
    result = TraceResult(_proof(datasets, outcomes), findings, pictures, decided=list(differences))
    return _with_readings(result, datasets[0]) if datasets else result


def traced_samples(live: Path) -> list[Placed]:
    """Return the samples whose objects are known, with or without targets."""
    return [sample for dataset in _read(live) for sample in dataset.annotated]


def _compare_preprocessing(datasets: list[_Dataset]) -> Iterator[tuple[str, Finding | None]]:
    """Compare the images that the model gets, if there is one dataset on each side."""
    if [dataset.phase for dataset in datasets] == ["train", "validation"]:
        training, validation = datasets
        yield from preprocessing.compare(training.inputs, validation.inputs, validation.call)


def _with_readings(result: TraceResult, dataset: _Dataset) -> TraceResult:
    stages = dict(zip(("loaded", "served", "given"), dataset.stages, strict=True))
    with np.errstate(all="ignore"):
        found = {name: boxes.agreement(stage, False) for name, stage in stages.items()}
    return replace(
        result,
        readings={name: READINGS.index(each.reading) for name, each in found.items() if each.holds},
        are_targets_encoded=bool(dataset.annotated) and not any(dataset.stages[1:]),
    )


def _proof(datasets: list[_Dataset], outcomes: list[_Outcome]) -> Proof:
    if failed := next((outcome for outcome in outcomes if outcome.status == "failed"), None):
        return Proof(DATA, "failed", failed.text)
    if not datasets:
        return Proof(DATA, "not made", "a sample cannot be loaded in a forked process")
    # The training data decides: valid validation data must not look like a valid run.
    status, text = outcomes[0].status, outcomes[0].text
    for dataset, outcome in zip(datasets[1:], outcomes[1:], strict=True):
        name = "validation" if dataset.phase == "validation" else "another dataset"
        if outcome.agreement:
            text += f"; in {name}, those of {outcome.agreement.samples} do"
        elif outcome.text != outcomes[0].text:
            text += f"; not made for {name}: {outcome.text}"
    return Proof(DATA, status, text)


def _read(live: Path, is_guest: bool = False) -> list[_Dataset]:
    folders = sorted(live.glob(f"*{SUFFIX}"), key=lambda folder: (folder / LOCK).stat().st_mtime)
    loaded = [(folder, load_record(folder / LOADED, LoadedBatch)) for folder in folders]
    batches = [(folder, batch) for folder, batch in loaded if batch]
    opened = [file for path in live.glob("*.opened") for file in read_opened(path)]
    opened += [file for _, batch in batches for file in batch.opened]
    images = [p.file for _, batch in batches for sample in batch.samples for p in sample.pieces]
    traced_at = max(((folder / LOCK).stat().st_mtime for folder in folders), default=0)
    annotations = Annotations(opened if images else [], images, traced_at)
    if is_guest:
        annotations = annotations.with_nearby_files()
    datasets: dict[str, _Dataset] = defaultdict(_Dataset)
    seen = [(b, load_record(folder / SERVED, BatchViews) or BatchViews()) for folder, b in batches]
    for batch, views in seen:
        dataset = datasets[batch.dataset]
        dataset.location, dataset.call = batch.location, dataset.call or views.call
        dataset.reason = dataset.reason or batch.reason
        if views.is_training is not None:
            dataset.phases.add(views.is_training)
        # If the script fetches ahead, the model gets a batch after the next one is served.
        alike = (v for b, v in seen if b.dataset == batch.dataset and b is not batch)
        others = [view for each in alike for view in each.given]
        for sample in batch.samples:
            _add(dataset, sample, views, others, annotations)
    return list(datasets.values())


def _add(
    dataset: _Dataset,
    sample: TracedSample,
    views: BatchViews,
    others: list[View],
    known: Annotations,
) -> None:
    dataset.traced.append(sample)
    sources = [
        Source(piece, piece.matrix, image)
        for piece in sample.pieces
        if piece.matrix is not None
        for image in known.of(piece.file)
    ]
    if not sources:
        return
    dataset.guessed = dataset.guessed or known.guessed_file(sources[0].image)
    dataset.annotated.append(Placed(sample, sources, sample.view, np.eye(3)))
    dataset.given += any(view.boxes is not None for view in views.given)
    found = [
        (sample.view, np.eye(3)),
        find_in(views.served, sample.view),
        find_in(views.given, sample.view) or find_in(others, sample.view),
    ]
    dataset.inputs += [Placed(sample, sources, *each) for each in found[2:] if each]
    counts = [len(each[0].boxes) for each in found if each and each[0].boxes is not None]
    for stage, each in zip(dataset.stages, found, strict=True):
        # More targets than before come from another image, as in a mixup of the batch.
        if each and each[0].boxes is not None and len(each[0].boxes) <= counts[0]:
            stage.append(Placed(sample, sources, *each))


def _judge(dataset: _Dataset) -> _Outcome:
    stages = [stage for stage in dataset.stages if len(stage) >= boxes.MIN_SAMPLES]
    if not stages:
        return _Outcome("not made", _why_not(dataset))
    agreements = [boxes.agreement(stage, dataset.phase == "validation") for stage in stages]
    held = [pair for pair in zip(stages, agreements, strict=True) if pair[1].holds]
    if held:
        return _judge_the_rest(dataset, *held[0])
    given = dataset.stages[-1]
    if dataset.given > 2 * len(given):
        return _Outcome("not made", "the script changes the images after the loader")
    for stage in reversed(stages):
        fault = boxes.find_fault(stage)
        is_doubtful = fault and fault.cause.may_be_fixed and stage is not given
        if is_doubtful and (dataset.phase is None or any(s.traced.holds_sizes for s in stage)):
            return _Outcome("not made", "the script may scale or shift the boxes after the loader")
        if fault and dataset.guessed and fault.cause.may_be_other_file:
            break
        if fault:
            certainty: Certainty = "likely" if is_doubtful else "proven"
            return _failure(dataset, fault, "box", dataset.location, certainty=certainty)
    best = max(agreements, key=lambda each: each.share)
    if best.samples < boxes.MIN_SAMPLES:
        return _Outcome("not made", "too few of the traced samples have boxes that can be judged")
    doubt = f"the script may not have read {dataset.guessed}"
    reason = doubt if dataset.guessed else "no mistake explains the rest"
    return _Outcome("not made", f"{best.share:.0%} of the boxes lie on their objects, and {reason}")


def _judge_the_rest(dataset: _Dataset, samples: list[Placed], agreement: Agreement) -> _Outcome:
    """Judge the masks and the way to the model, of a dataset whose boxes are right."""
    loaded, _, given = dataset.stages
    reading = agreement.reading
    if not agreement.is_in_file_pixels:
        earlier = {id(sample.traced): sample for sample in samples}
        pairs = [(earlier[id(s.traced)], s) for s in given if id(s.traced) in earlier]
        if dataset.phase == "train" and (fault := boxes.fault_after_loader(pairs, reading)):
            return _failure(dataset, fault, "box", dataset.call, is_after_loader=True)
        if dataset.phase == "train" and samples is not given and not _holds(given):
            fault = boxes.find_fault(given)
            if fault and fault.reading == reading:
                return _failure(dataset, fault, "box", dataset.call, is_after_loader=True)
        for kind, find in ("mask", find_mask_fault), ("keypoint", find_keypoint_fault):
            if samples is loaded and (fault := find(loaded, reading)):
                return _failure(dataset, fault, kind, dataset.location)
    frame = " of their files" * agreement.is_in_file_pixels
    text = (
        f"the boxes of {counted(agreement.samples, 'sample')} lie on their objects "
        f"(median IoU {agreement.median_iou:.2f}), as {reading}{frame}"
    )
    if dataset.given and not (frame or _holds(given)):
        text += ", but could not be followed from the loader to the model"
    picture = None if frame else _draw(samples[0], reading, "box")
    return _Outcome("ok", text, picture=picture, agreement=agreement)


def _holds(samples: list[Placed]) -> bool:
    return boxes.agreement(samples, may_be_in_file_pixels=False).holds


def _why_not(dataset: _Dataset) -> str:
    if len(dataset.traced) < boxes.MIN_SAMPLES:
        return dataset.reason or "too few samples were loaded"
    if not dataset.annotated:
        return "the script opened no annotation file that detsan can match to its images"
    return "no boxes were found in the samples"


def _failure(
    dataset: _Dataset,
    fault: Fault,
    kind: str,
    place: Location | None,
    is_after_loader: bool = False,
    certainty: Certainty = "proven",
) -> _Outcome:
    first, samples = fault.samples[0], _SAMPLES_OF[dataset.phase]
    notes = []
    if fault.detail:
        notes.append(f"The first is {Path(first.sources[0].piece.file).name}. {fault.detail}")
    if is_after_loader:
        notes.append("The loader's boxes are right. This happened on the way to this call.")
    elif transform := first.traced.transforms.get(fault.cause.transform):
        verb = {"flip": "flipped", "resize": "resized"}[fault.cause.transform]
        notes.append(f"The image was {verb} by {transform.name}.")
        place = transform.location or place
    if dataset.guessed:
        certainty = "likely"
        notes.append(f"This assumes that the script read {dataset.guessed} before it was watched.")
    message = (
        f"in {len(fault.samples)} of {fault.total} {samples}, the {_PLURALS[kind]} are off their "
        f"objects: {fault.cause.text}"
    )
    named = (
        replace(each.traced.sample, file=Location(each.sources[0].piece.file).nearby().file)
        for each in fault.samples[:_SAMPLES_NAMED]
    )
    finding = Finding(
        f"{kind}-misplaced",
        message,
        certainty=certainty,
        help=fault.cause.help,
        location=place,
        phase=dataset.phase,
        samples=tuple(named),
        notes=tuple(notes),
        evidence={
            "samples": fault.total,
            "misplaced": len(fault.samples),
            "boxes_as": str(fault.reading),
        },
    )
    clearest = min(fault.samples, key=lambda each: _mean_iou(each, fault.reading))
    return _Outcome("failed", message, [finding], _draw(clearest, fault.reading, kind))


def _mean_iou(sample: Placed, reading: Reading) -> float:
    return float(sample.objects.overlaps(sample.all_targets(reading)).max(1, initial=0).mean())


def _draw(sample: Placed, reading: Reading, kind: str) -> str:
    """Draw the sample with its targets. Those that are off their objects are red."""
    targets, colors = sample.all_targets(reading), viewable(sample.traced.planes.astype(np.float32))
    is_off = ~sample.objects.fit(targets).any(1) & sample.judged(reading)
    in_sample = project_boxes(np.linalg.inv(sample.to_view), targets / sample.size)
    size = np.tile(colors.shape[1::-1], 2)
    shapes = Shapes(in_sample * size, highlights=np.flatnonzero(is_off).tolist())
    if kind == "mask" and sample.traced.masks is not None:
        shapes = replace(
            shapes, masks=[PlacedMask(m, (0, 0, *size[:2])) for m in sample.traced.masks]
        )
    if kind == "keypoint" and (points := sample.traced.keypoints) is not None:
        scale = size[:2] / (sample.size[:2] if points_exceed_relative(points[..., :2]).any() else 1)
        shapes = replace(shapes, keypoints=points * (*scale, 1)[: points.shape[2]])
    return thumbnail(Picture(colors, shapes), _PICTURE_SIDE)


def _random_validation(dataset: _Dataset) -> Finding | None:
    """Report validation images whose pixels another seed puts in other places."""
    changed = [sample for sample in dataset.traced if sample.is_random]
    if len(changed) < 2:
        return None
    transform = next(filter(None, (sample.transforms.get("flip") for sample in changed)), None)
    what = f"validation images are {'flipped' if transform else 'flipped or moved'} at random"
    return Finding(
        "evaluation-augmented",
        f"{what}, but are scored against a ground truth that does not move with them",
        certainty="likely",
        location=(transform and transform.location) or dataset.location,
        phase="validation",
        samples=tuple(traced.sample for traced in changed[:_SAMPLES_NAMED]),
        notes=(f"They were flipped by {transform.name}.",) if transform else (),
    )
