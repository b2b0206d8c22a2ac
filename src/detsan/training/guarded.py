"""A whole run, in order: vet the data, plan, rehearse and train, with the sanitizer watching."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detsan.datasets import Dataset
from detsan.errors import DetsanError, SanitizerError
from detsan.findings import Policy, Report
from detsan.findings.terminal import Terminal
from detsan.lint import vet
from detsan.models import Detector
from detsan.models.darknet.cfg import DarknetFileError
from detsan.sanitizer import Settings, sanitize
from detsan.training import briefing
from detsan.training.callbacks import describe_scores
from detsan.training.fitting import fit, rehearse
from detsan.training.presets import Choices, resolve
from detsan.training.run_folder import RunFolder
from detsan.training.selection import Selection, select
from detsan.training.settings import RunSettings


class GuardedTraining:
    """Fills `report` as it goes, so that it holds the findings however the run ends."""

    def __init__(self, out: Path, policy: Policy, report: Report, terminal: Terminal) -> None:
        self._folder = RunFolder(out)
        self._policy, self._report, self._terminal = policy, report, terminal

    def run(self, dataset: Dataset, choices: Choices, *, strict: bool) -> dict[str, float]:
        """The best checkpoint's metrics. Nothing is written until the input is known to be good."""
        self._folder.require_unused()
        selection = self._select(dataset, choices, strict=strict)
        settings, detector = self._build(choices, selection)

        with self._watching():
            rehearse(detector, selection, settings)
            self._terminal.status("rehearsed training, validation and saving")
            self._folder.start(settings)  # not before, so that a failed rehearsal leaves it free
            metrics = fit(detector, selection, settings, self._folder)
        self._terminal.status(f"best: {describe_scores(metrics)}, in {self._folder.best}")
        return metrics

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """The sanitizer's findings join the dataset's, in the report and in the run's folder."""
        self._report.write(self._folder.findings)
        watched = Report()
        try:
            # The anchors were fitted to these objects, and are not the user's to change.
            policy = replace(self._policy, ignore=(*self._policy.ignore, "box-unmatched"))
            with sanitize(Settings(policy=policy, on_error="stop")) as session:
                watched = session.report
                yield
        finally:
            self._report.findings += watched.findings
            self._report.summary = watched.summary | self._report.summary
            self._report.write(self._folder.findings)

    def _build(self, choices: Choices, selection: Selection) -> tuple[RunSettings, Detector]:
        try:
            settings = resolve(choices, selection)
            briefing.show_plan(self._terminal, selection, settings)
            torch.manual_seed(settings.seed)
            detector = settings.detector.build(len(settings.categories), choices.weights)
        except DarknetFileError as error:
            self._report.findings += error.findings
            for finding in error.findings:
                self._terminal.finding(finding)
            raise SanitizerError(str(error), error.findings[0]) from None
        if detector.beginning:
            self._terminal.status(detector.beginning)
        return settings, detector

    def _select(self, dataset: Dataset, choices: Choices, *, strict: bool) -> Selection:
        model = choices.model
        if model.masks and len(dataset.objects) and not dataset.has_masks:
            raise DetsanError(
                f"{model.name} trains on masks, and {dataset.root} has only boxes: "
                "use --model faster-rcnn"
            )
        verdict = vet(dataset, masks=model.masks)
        findings = self._policy.apply(verdict.findings)
        self._report.findings += findings
        for finding in findings:
            self._terminal.concise(finding)
        if strict and (faults := [finding for finding in findings if finding.severity != "note"]):
            self._terminal.status("not training: --strict refuses a dataset with faults")
            raise SanitizerError(str(faults[0]), faults[0])
        selection = select(
            dataset,
            verdict,
            masks=model.masks,
            seed=choices.seed,
            ignore_masks=choices.ignore_masks,
        )
        self._report.summary |= briefing.tally(selection)
        return selection
