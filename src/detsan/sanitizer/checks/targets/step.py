"""What the target checks share about a step, and how they report a model's known contract."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from detsan.detection.adapters.adapter import Overrides
from detsan.findings import Finding
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.pending import PendingFinding, Repro
from detsan.sanitizer.recording.stacks import Stack

Located = list[tuple[Finding, list[int]]]  # each finding with the faulty positions in the batch
Attribute = Callable[[list[int]], Attribution]


@dataclass
class TargetStep:
    is_checked: bool = False  # a module got this step's targets, so the loader's need no check
    has_contract: bool = False  # in this loop, the training targets go to a known model
    has_found_any: bool = False


def with_overrides(findings: Located, overrides: Overrides) -> Located:
    """Lower or drop the rules that a framework tolerates."""
    kept = []
    for finding, positions in findings:
        if severity := overrides.get(finding.rule, finding.severity):
            is_lower = finding.severity != "note"
            kept.append((replace(finding, severity=severity) if is_lower else finding, positions))
    return kept


def submit_all(
    engine: Engine, findings: Located, stack: Stack, attribute: Attribute, repro: Repro
) -> None:
    """Warnings come first, since an error ends the run and they may be its cause."""
    for finding, positions in sorted(findings, key=lambda pair: pair[0].severity == "error"):
        if engine.stopper.cause is None:
            engine.submit(
                PendingFinding(finding, stack, partial(attribute, positions), repro=repro)
            )
