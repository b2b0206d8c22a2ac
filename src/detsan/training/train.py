"""A whole training run: check the data, plan, rehearse, and train under the sanitizer."""

import io
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from detsan.datasets import Dataset
from detsan.datasets.check import TrainableSubset, filter_for_training
from detsan.datasets.results import Results
from detsan.datasets.results.review_file import write_review
from detsan.datasets.results.terminal import show_analysis
from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Finding, Policy, Report, counted
from detsan.findings.terminal import Terminal
from detsan.sanitizer.session import sanitize_trainer
from detsan.training.checkpoints import load_detector, read_checkpoint
from detsan.training.data.selection import Selection, select
from detsan.training.devices import choose_device
from detsan.training.finetuning import start_from
from detsan.training.loop.logs import describe_scores
from detsan.training.loop.runner import LoopRunner
from detsan.training.loop.supervisor import OUT_OF_TIME, RunContext, StopReason
from detsan.training.models import Detector
from detsan.training.models.darknet.cfg import DarknetFileError
from detsan.training.options import Options
from detsan.training.presets import Choices, resolve
from detsan.training.ranks import Cluster
from detsan.training.run_folder import RunFolder
from detsan.training.settings import RunSettings, Tiling
from detsan.training.splits import EarlierRun, encode_split, new_split, resumed_split

_SOURCES_TRACED = 3  # annotation files, from which the trace finds the dataset


class GuardedTraining:
    """Runs one training. `report` is filled on the way, so it has the findings even on failure."""

    def __init__(
        self, out: Path, options: Options, cluster: Cluster, policy: Policy, report: Report
    ) -> None:
        self._folder, self._options, self._cluster = RunFolder(out), options, cluster
        self._policy, self._report = policy, report
        self._is_first = cluster.rank == 0
        self._terminal = Terminal(sys.stderr if self._is_first else io.StringIO())
        self._started = time.monotonic()

    def run(self, dataset: Dataset, resume: bool) -> dict[str, float]:
        """Train, and return the best checkpoint's metrics. Invalid input writes nothing."""
        checkpoint = None
        choices = Choices.of(self._options, self._cluster.size, resuming=resume)
        if resume:
            checkpoint, settings = read_checkpoint(self._folder.last)
            earlier = EarlierRun.of(self._folder.last, settings, checkpoint.get("split"))
            selection, split = self._select(dataset, choices, earlier)
            detector = self._resume(settings, selection, checkpoint["progress"]["step"])
        else:
            selection, split = self._select(dataset, choices)
            settings, detector = self._build(choices, selection)
        runner = LoopRunner(selection, settings, self._options, self._cluster)
        with self._watching(settings, split, runner, dataset) as context:
            if not resume:
                runner.rehearse(detector)
                self._terminal.status("rehearsed training, validation and saving")
                if self._is_first:  # not before, so that a failed rehearsal leaves the folder free
                    self._folder.start(settings)
            if self._is_first:
                self._folder.write_split(split)
            reason = runner.fit(detector, context, checkpoint)
            self._summarize(context, runner, reason)
        self._raise_if_stopped(reason, runner.state.step)
        if self._is_first:
            self._show_results(context, selection, runner.state.best)
        return runner.state.best

    @contextmanager
    def _watching(
        self, settings: RunSettings, split: str, runner: LoopRunner, dataset: Dataset
    ) -> Iterator[RunContext]:
        """Run under the sanitizer. It only reports, since all ranks must stop together."""
        self._write_findings()
        # The anchors were fitted to these objects, and the user cannot change them.
        ignored = [*self._policy.ignore, "box-unmatched"]
        if not self._is_first:
            ignored.append("library-bug")  # otherwise every rank would report it
        policy = replace(self._policy, ignore=tuple(ignored))
        allowed = self._options.time_limit_seconds
        deadline = None if allowed is None else self._started + allowed
        context = RunContext(settings, split, self._options, self._folder, Report(), deadline)
        try:
            # The sanitizer would count the rehearsal's steps, and restart at 0 on resuming.
            with sanitize_trainer(
                policy, lambda: {"epoch": runner.state.current_epoch, "step": runner.state.step}
            ) as session:
                journal = session.engine.journal
                # The trace cannot see masks being opened.
                if journal and session.engine.settings.check_annotations:
                    for number in range(min(len(dataset.sources), _SOURCES_TRACED)):
                        journal.opened(str((dataset.root / dataset.sources[number]).absolute()))
                context.watched = session.report
                context.count_errors = lambda: session.engine.error_count
                yield context
        finally:
            self._report.findings += context.findings()
            self._report.summary = context.watched.summary | self._report.summary
            self._write_findings()

    def _summarize(self, context: RunContext, runner: LoopRunner, reason: StopReason) -> None:
        # A finished run that is resumed starts no Trainer, and so has no process group.
        if self._cluster.size > 1 and dist.is_initialized():
            everyone: list[Any] = [None] * self._cluster.size
            dist.all_gather_object(everyone, context.findings())
            del everyone[self._cluster.rank]
            context.others += [finding for of_rank in everyone for finding in of_rank]
            dist.destroy_process_group()
        state = runner.state
        counts = {"samples_set_aside": state.set_aside, "steps_skipped": state.skipped}
        self._report.summary |= counts | {"retries": state.retries}
        faults = [f"skipped {counted(state.set_aside, 'sample')}"] if state.set_aside else []
        faults += [f"skipped {counted(state.skipped, 'step')}"] if state.skipped else []
        if faults:
            self._terminal.status(f"{' and '.join(faults)}; see {self._folder.findings}")
        if isinstance(reason, Finding):
            context.others.append(reason)
        elif reason is None and state.epoch < context.settings.schedule.epochs:
            self._terminal.status(
                f"stopped early: AP did not improve in {self._options.patience} validations"
            )

    def _raise_if_stopped(self, reason: StopReason, step: int) -> None:
        how_to_resume = f"add --resume to continue from {self._folder.last}"
        if isinstance(reason, Finding):
            self._terminal.finding(reason)
            self._terminal.status(f"stopped; the last good state is in {self._folder.last}")
            raise SanitizerError(str(reason), reason)
        if reason == OUT_OF_TIME:
            self._terminal.status(f"reached the time limit at step {step}; {how_to_resume}")
        elif reason:
            self._terminal.status(
                f"stopped by {signal.Signals(reason).name} at step {step}; {how_to_resume}"
            )
            raise KeyboardInterrupt if reason == signal.SIGINT else SystemExit(128 + reason)

    def _show_results(
        self, context: RunContext, selection: Selection, best: dict[str, float]
    ) -> None:
        from detsan.training.results import write_run_page

        validation = context.best_validation
        if validation is None:  # the best came before the run was resumed
            alone = LoopRunner(selection, context.settings, self._options, Cluster())
            validation = alone.validate(load_detector(self._folder.best)[0]).validation
        folder, dataset = self._folder, selection.dataset
        results = Results.of(dataset, validation, dataset.class_names)
        found = self._policy.apply(results.findings)
        self._report.findings += found
        self._report.summary["analysis"] = results.summary
        self._write_findings()
        with folder.keeping_review():
            write_review(folder.review, results)
        write_run_page(folder, selection, context.settings, results, self._report.findings)
        for finding in found:
            self._terminal.finding(finding)
        show_analysis(self._report.summary["analysis"], folder.review, self._terminal)
        self._terminal.status(
            f"best: {describe_scores(best)}, in {folder.best}; see {folder.results}"
        )

    def _write_findings(self) -> None:
        if self._is_first:
            self._report.write(self._folder.findings)

    def _build(self, choices: Choices, selection: Selection) -> tuple[RunSettings, Detector]:
        try:
            settings = resolve(choices, selection)
            _show_plan(self._terminal, selection, settings)
            torch.manual_seed(settings.seed)
            weights = None if choices.start else choices.backbone_weights
            detector = settings.detector.build(len(settings.categories), weights)
        except DarknetFileError as error:
            self._report.findings += error.findings
            for finding in error.findings:
                self._terminal.finding(finding)
            raise SanitizerError(str(error), error.findings[0]) from None
        if choices.earlier and (choices.options.backbone or choices.options.cfg):
            self._terminal.status(
                f"--backbone and --cfg have no effect: the architecture is that of {choices.start}"
            )
        if choices.start:
            self._terminal.status(
                start_from(detector, choices.start, selection.dataset.class_names)
            )
        elif detector.weights_note:
            self._terminal.status(detector.weights_note)
        return settings, detector

    def _resume(self, settings: RunSettings, selection: Selection, step: int) -> Detector:
        if settings.ranks != self._cluster.size:
            raise DetsanError(
                f"cannot resume on {counted(self._cluster.size, 'rank')}: the run's batches and "
                f"learning rate are for {settings.ranks}. Start a new run with --weights instead"
            )
        _show_plan(self._terminal, selection, settings)
        self._terminal.status(f"resuming from step {step}")
        if self._folder.findings.exists():
            earlier = Report.read(self._folder.findings).findings
            # Findings about the dataset and the libraries are not kept, since they come again.
            self._report.findings += [
                f for f in earlier if f.step is not None and f.rule != "library-bug"
            ]
        return settings.detector.build(len(settings.categories))

    def _select(
        self, dataset: Dataset, choices: Choices, resumed: EarlierRun | None = None
    ) -> tuple[Selection, str]:
        """Choose the images to train and validate on. The text is that of split.json."""
        if resumed and resumed.settings.class_names != dataset.class_names:
            raise DetsanError(f"cannot resume: {dataset.root} and the run have different classes")
        subset, missing = self._filter(dataset, choices, resumed), []
        if resumed:
            images = resumed.images_in(dataset, subset, is_same_dataset=True)
            split, missing = resumed_split(dataset, subset, images), images.missing
        else:
            split = new_split(dataset, subset, choices.seed, choices.earlier_run)
        ignored = Path(self._options.ignore_masks) if self._options.ignore_masks else None
        selection = select(dataset, subset, split, masks=choices.model.masks, ignore_masks=ignored)
        self._report.summary |= _dataset_counts(selection)
        return selection, encode_split(dataset, split, missing) if self._is_first else ""

    def _filter(
        self, dataset: Dataset, choices: Choices, resumed: EarlierRun | None
    ) -> TrainableSubset:
        model = choices.model
        if model.masks and len(dataset.objects) and not dataset.has_masks:
            raise DetsanError(
                f"{model.name} trains on masks, and {dataset.root} has only boxes: "
                "use --model faster-rcnn"
            )
        conversion = resumed.settings.pixels if resumed else choices.pixels
        subset = filter_for_training(dataset, masks=model.masks, conversion=conversion)
        findings = self._policy.apply(subset.findings)
        self._report.findings += findings
        for finding in findings:
            self._terminal.concise(finding)
        if self._options.strict and (faults := [f for f in findings if f.severity != "note"]):
            self._terminal.status("not training: --strict refuses a dataset with faults")
            raise SanitizerError(str(faults[0]), faults[0])
        if not subset.usable_objects.any():
            raise DetsanError(f"{dataset.root} has no valid object to train on")
        return subset


def _dataset_counts(selection: Selection) -> dict[str, int]:
    """Count the images and objects, for the summary of a run's report."""
    subset, split = selection.subset, selection.split
    return {
        "images": len(subset.usable_images),
        "objects": len(subset.usable_objects),
        "images_left_out": int((~subset.usable_images).sum()),
        "objects_left_out": int((~subset.usable_objects).sum()),
        "train_images": len(split.train),
        "validation_images": len(split.validation),
    }


def _show_plan(terminal: Terminal, selection: Selection, settings: RunSettings) -> None:
    counts = _dataset_counts(selection)
    left_out = [
        counted(counts[f"{noun}s_left_out"], noun)
        for noun in ("image", "object")
        if counts[f"{noun}s_left_out"]
    ]
    if left_out:
        terminal.status(f"left out {' and '.join(left_out)}; your files are unchanged")
    if selection.split.note:
        terminal.status(selection.split.note)
    terminal.status(
        f"training on {counted(counts['train_images'], 'image')} and validating on "
        f"{counts['validation_images']:,}, with {counted(len(settings.categories), 'class')}"
    )
    regions = int((selection.is_ignore_region & selection.subset.usable_objects).sum())
    sources = {"mask": len(selection.ignore_masks), "crowd or difficult object": regions}
    ignored = [counted(count, noun) for noun, count in sources.items() if count]
    if ignored:
        terminal.status(f"ignoring the regions of {' and '.join(ignored)}")
    if settings.tiling:
        terminal.status(_describe_tiling(settings, settings.tiling))
    schedule = settings.schedule
    images = schedule.batch_size * schedule.accumulate * settings.ranks
    side = max(settings.augmentation.longer_sides, default=settings.image_size.longer)
    ranks = f" with {settings.ranks} ranks" if settings.ranks > 1 else ""
    terminal.status(
        f"{settings.model} on {settings.detector.name}, "
        f"up to {side} px, {counted(schedule.epochs, 'epoch')} "
        f"with {counted(images, 'image')} per step, "
        f"in {settings.precision} on {choose_device().type}{ranks}"
    )


def _describe_tiling(settings: RunSettings, tiling: Tiling) -> str:
    plan = f"training on crops of {tiling.side} px, and validating on overlapping tiles"
    if settings.options.tile:
        return plan
    return f"objects would be too small in a resized image: {plan} (--tile 0 uses whole images)"
