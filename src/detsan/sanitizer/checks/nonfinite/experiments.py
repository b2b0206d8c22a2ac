"""Jobs that may diverge: the trials of a sweep, and the run of a learning-rate finder.

For their script, NaN is a result. So it is a warning, and the job goes on exactly as it would
without us, which is the only thing that every way to handle a NaN is prepared for.
"""

from detsan.sanitizer.checks.nonfinite.diagnosis import FROM_WEIGHTS, Diagnosis
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.sweeps import loop_between

_FINDER = (
    "The learning rate has grown by the same factor at each step, so this is taken for a "
    "learning-rate finder, and the run goes on."
)
_FOLLOWS = "This probably follows from the NaN that was reported earlier."


class Experiments:
    def __init__(self, engine: Engine, diagnosis: Diagnosis) -> None:
        self._engine, self._diagnosis = engine, diagnosis
        self._watched_from = [] if engine.is_launched else stacks.capture()

    @property
    def is_lost(self) -> bool:
        """Whether this job has been left to diverge, so that its NaN is no news."""
        state = self._engine.state
        job = state.timeline.job
        if job.is_lost and state.calls.awaits_backward and self._why_it_may_diverge() is None:
            job.is_lost = False  # it trains on, after its finder or outside its loop
        return job.is_lost

    def excuse(self, error: PendingFinding) -> bool:
        """If the job may diverge, report the error as a warning, and give the job up."""
        warning = self.as_warning(error)
        if warning:
            self._submit_once(warning)
        return warning is not None

    def as_warning(self, error: PendingFinding) -> PendingFinding | None:
        """Give the job up, and return the finding to report. None if it must stay an error."""
        engine = self._engine
        note = None if engine.stopper.goes_on else self._why_it_may_diverge()
        if note is None or _is_in_the_data(error, engine.state.timeline.job.weights.has_stepped):
            return None
        warning = error.changed(note, severity="warning")
        placed = engine.reporter.place(warning.finding, warning.stack)
        if placed and placed.severity == "error":  # by the user's settings
            return None
        engine.state.timeline.job.is_lost = True
        return self._with_trial(warning)

    def consequence(self, symptom: PendingFinding) -> PendingFinding:
        return symptom.changed(_FOLLOWS, severity="note")

    def warn(self, warning: PendingFinding) -> None:
        """Report a warning. If a trial diverges, say which one."""
        if warning.finding.rule == "loss-diverged" and (note := self._why_it_may_diverge()):
            self._submit_once(self._with_trial(warning.changed(note)))
        else:
            self._engine.submit(warning)

    def _submit_once(self, warning: PendingFinding) -> None:
        job = self._engine.state.timeline.job
        if not job.is_reported:
            job.is_reported = True
            self._engine.submit(warning)

    def _why_it_may_diverge(self) -> str | None:
        if loop := self._engine.sweep():
            place = loop.in_package()
            return (
                f"The optimizer is built inside a loop, at {place}, so this is taken for one "
                "trial of a sweep, and the run goes on."
            )
        return _FINDER if self._diagnosis.history.rates.is_searching else None

    def _with_trial(self, pending: PendingFinding) -> PendingFinding:
        finding, rate = pending.finding, self._diagnosis.history.rates.latest
        facts: dict[str, float] = {}
        job = self._engine.state.timeline.job
        # A block or a callback inside the loop sees one trial, and cannot count them.
        if self._engine.sweep() and not loop_between(self._watched_from, job.origin):
            facts["trial"] = job.trial
        if rate is not None:
            facts["learning_rate"] = rate
        which = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in facts.items())
        message = f"{finding.message} ({which})" if facts else finding.message
        return pending.changed(message=message, evidence={**finding.evidence, **facts})


def _is_in_the_data(error: PendingFinding, has_stepped: bool) -> bool:
    """Whether the value arises whatever the weights are, and so in every trial."""
    finding = error.finding
    if finding.rule.startswith("box-"):
        return True
    if finding.evidence.get(FROM_WEIGHTS):
        return False
    return not has_stepped or bool(error.attribute().samples)
