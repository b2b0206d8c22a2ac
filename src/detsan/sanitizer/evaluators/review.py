"""Applying the rules on predictions to a run's scorings: how often, and when to report."""

from dataclasses import dataclass, field, replace

from detsan.detection.adapters.limits import Limit
from detsan.detection.scoring import check_limit, diagnose
from detsan.findings import Finding, counted
from detsan.sanitizer.evaluators.coverage import find_unpredicted
from detsan.sanitizer.evaluators.hidden_limit import find_hidden_limit
from detsan.sanitizer.evaluators.run import Run
from detsan.sanitizer.evaluators.scoring import Scoring, Site

_MAX_SITES = 32
_ALWAYS_DIAGNOSED = 4  # scorings at one site. Then it is two per doubling, and the last
_GOOD_AP = 0.5
_MIN_IMAGES = 4  # whose AP says something about the model
_MIN_STEPS = 50  # after which a run that ends should have learned something
_LONG_STEPS = 2000  # and after which one that goes on should have
_LONG_SCORINGS = 3
# A warning or an error of any other rule may be why the model has not learned.
_HARMLESS = ("loader-slow", "graph-retained", "library-bug")


@dataclass
class _History:
    count: int = 0
    is_settled: bool = False  # AP is good, or its cause is reported
    has_scored: bool = False  # AP has been clear of 0
    steps: int | None = None  # at the latest scoring
    rounds: int = 0  # scorings with training before them
    skipped: Scoring | None = None  # the latest, unless it was diagnosed
    near_zero: Finding | None = None
    # Found before any training: a sanity check scores few batches, and a new head has any order
    # of classes. They are reported if no training follows.
    held: dict[str, Finding] = field(default_factory=dict)


class Reviewer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.has_seen_evaluator = False
        self._sites: dict[Site, _History] = {}
        self._reported: set[str | tuple[str, str]] = set()  # warnings' rules, notes and limits

    @property
    def _has_found_cause(self) -> bool:
        """Whether a warning was reported here, even if the user ignores its rule."""
        return any(isinstance(key, str) for key in self._reported)

    def wants(self, site: Site) -> bool:
        history = self._sites.get(site)
        return not history.is_settled if history else len(self._sites) < _MAX_SITES

    def review(self, scoring: Scoring, is_evaluator: bool = True) -> None:
        self.has_seen_evaluator |= is_evaluator
        history, run = self._sites.setdefault(scoring.site, _History()), self.run
        history.count += 1
        history.rounds += bool(run.steps) and run.steps != history.steps
        history.steps, history.skipped = run.steps, None
        sample = replace(scoring.sample, input_sizes_hw=list(run.predicted.sizes_hw))
        is_due = history.count % (1 << max(history.count.bit_length() - 2, 0)) == 0
        self._check_limits(scoring)
        if not (is_due or history.count <= _ALWAYS_DIAGNOSED):
            history.skipped = replace(scoring, sample=sample, whole=None)
            return
        self._check_coverage(scoring, history)
        self._diagnose(replace(scoring, sample=sample), history)
        if history.rounds >= _LONG_SCORINGS and (run.steps or 0) >= _LONG_STEPS:
            self._report_near_zero(history)

    def forget(self) -> None:
        """Drop what is pending, which a forked child must leave to its parent."""
        self._sites.clear()

    def check_limit(self, object_counts: list[int], limit: Limit, site: Site) -> None:
        if (key := (limit.whose, limit.setting)) not in self._reported and (
            finding := check_limit(object_counts, limit.count, limit.whose, limit.help)
        ):
            self._reported |= {key, finding.rule}
            self.run.report(replace(finding, stack=site))

    def finish(self, has_trained_weights: bool) -> None:
        """`has_trained_weights` says whether a run that did not train had a model worth scoring."""
        steps, histories = self.run.steps, list(self._sites.values())
        for history in histories:
            if history.skipped:
                self._diagnose(history.skipped, history)
            for finding in () if steps else history.held.values():
                self._report(finding)
        for history in histories:
            # A scoring from early in the run says nothing about the model that it ends with.
            is_trained = (history.steps or 0) >= max(_MIN_STEPS, (steps or 0) / 2)
            if is_trained or (has_trained_weights and not steps):
                self._report_near_zero(history)

    def _check_limits(self, scoring: Scoring) -> None:
        if scoring.limit:
            self.check_limit(scoring.limited_counts, scoring.limit, scoring.site)
        predicted, counts = self.run.predicted, scoring.object_counts
        # A model that is run on tiles has its limit for each of them.
        is_tiled = predicted.count > 2 * len(counts)
        limit, most = predicted.limit, max(scoring.detection_counts, default=0)
        if limit and most <= limit.count and (not is_tiled or most == limit.count):
            self.check_limit(counts, limit, predicted.site)

    def _check_coverage(self, scoring: Scoring, history: _History) -> None:
        run = self.run
        if run.is_rehearsal or "evaluation-incomplete" in self._reported:
            return
        if finding := find_unpredicted(scoring, run.predicted, run.world_size):
            self._found(replace(finding, stack=scoring.given_at or scoring.site), history)

    def _diagnose(self, scoring: Scoring, history: _History) -> None:
        history.skipped, diagnosis = None, diagnose(scoring.sample)
        if diagnosis.ap50 is None:
            return
        site = scoring.given_at or scoring.site
        causes = [*diagnosis.causes, *filter(None, [find_hidden_limit(scoring, diagnosis.ap50)])]
        for cause in filter(None, map(scoring.qualify, causes)):
            self._found(replace(cause, stack=site), history)
        is_sample_enough = len(scoring.sample.images) >= _MIN_IMAGES
        is_good = diagnosis.ap50 >= _GOOD_AP and is_sample_enough
        history.is_settled = history.steps != 0 and (is_good or bool(diagnosis.causes))
        history.has_scored |= diagnosis.note is None
        note = diagnosis.note and scoring.qualify(diagnosis.note)
        is_near_zero = note and is_sample_enough and not history.has_scored
        history.near_zero = replace(note, stack=site) if note and is_near_zero else None

    def _report_near_zero(self, history: _History) -> None:
        note, steps = history.near_zero, history.steps
        others = (each for each in self.run.findings if each.rule not in _HARMLESS)
        is_explained = any(each.severity != "note" for each in others)
        if note is None or is_explained or self._has_found_cause:
            return
        if steps:
            ruled_out = (
                f"In {counted(steps, 'training step')}, the checks of the targets, losses, "
                "gradients, optimizer, loaded weights and preprocessing found no cause."
            )
        elif self.run.predicted.count:
            ruled_out = "The check of the loaded weights found no cause."
        else:
            ruled_out = "The predictions were made elsewhere, so the model was not checked."
        self._report(replace(note, notes=(*note.notes, ruled_out)))

    def _found(self, finding: Finding, history: _History) -> None:
        if history.steps == 0 and finding.rule in ("evaluation-incomplete", "prediction-labels"):
            history.held.setdefault(finding.rule, finding)
        else:
            self._report(finding)

    def _report(self, finding: Finding) -> None:
        """Each rule is reported once, though a note leaves room for a warning."""
        if not self._reported & {finding.rule, (finding.rule, finding.severity)}:
            is_note = finding.severity == "note"
            self._reported.add((finding.rule, finding.severity) if is_note else finding.rule)
            self.run.report(finding)
