"""Chooses the fixes for one inspection of the working copy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from detsan.findings import Finding, Policy, counted
from detsan.fixes.edits import Fix
from detsan.fixes.formats.editor import image_of
from detsan.fixes.guesses import GUESSES
from detsan.fixes.remedies import REMEDIES
from detsan.fixes.survey import Survey
from detsan.lint.faults import Fault

_OF_WHOLE_FILES = ("annotation-missing", "id-dangling", "id-duplicate", "id-unsafe")


@np.errstate(all="ignore")  # invalid numbers may be of any size
def plan(survey: Survey, policy: Policy, unsafe: bool) -> list[Fix]:
    """Return the fixes to apply. In a conflict the earlier fix wins, so removals come first."""
    offers = _offers(survey, policy, unsafe)
    chosen = (next((f for f in ways if f.edits and (f.safe or unsafe)), None) for ways in offers)
    fixes = _without_false_backgrounds(survey, _one_for_each_fault(filter(None, chosen)))
    return sorted(fixes, key=lambda fix: (not fix.leaves_out, not fix.drops, fix.row is not None))


@np.errstate(all="ignore")
def guessable(survey: Survey, policy: Policy) -> set[str]:
    """Return the rules that have an unsafe fix for this dataset."""
    guesses = (_guesses(survey, fault) for fault in _faults(survey, policy))
    offers = (*guesses, *_mends(survey, policy), *_completions(survey, policy))
    found = (next((fix for fix in ways if fix.edits and not fix.safe), None) for ways in offers)
    return {fix.rule for fix in found if fix}


def _offers(survey: Survey, policy: Policy, unsafe: bool) -> Iterator[Iterable[Fix]]:
    """For each problem, yield its possible fixes, best first."""
    for fault in _faults(survey, policy):
        if unsafe:  # first, since the safe fix may drop an object that an unsafe fix can keep
            yield from ([fix] for fix in _guesses(survey, fault))
        if remedy := REMEDIES.get((fault.table, fault.defect.rule)):
            yield from ([fix] for fix in remedy(survey, fault))
    yield from _mends(survey, policy)
    yield from ([fix] for fixes in _completions(survey, policy) for fix in fixes)


def _faults(survey: Survey, policy: Policy) -> list[Fault]:
    return [fault for fault in survey.inspection.faults if policy.wants(fault.defect.rule)]


def _others(survey: Survey, policy: Policy) -> list[Finding]:
    return [finding for finding in survey.inspection.others if policy.wants(finding.rule)]


def _guesses(survey: Survey, fault: Fault) -> Iterator[Fix]:
    if guess := GUESSES.get((fault.table, fault.defect.rule)):
        yield from (replace(fix, safe=False) for fix in guess(survey, fault))


def _mends(survey: Survey, policy: Policy) -> Iterator[Iterable[Fix]]:
    for finding in _others(survey, policy):
        image = image_of(finding)
        # Here the mask is unreadable. Without it, the image's objects would count as background.
        if finding.rule == "image-unreadable" and image is not None:
            yield [survey.leave_out(finding.rule, finding.message, image)]
        else:
            yield survey.editor.mend(finding)


def _completions(survey: Survey, policy: Policy) -> Iterator[Iterator[Fix]]:
    dataset, editor = survey.dataset, survey.editor
    wanted = {
        (finding.rule, editor.draft.relative(finding.location).file)
        for finding in _others(survey, policy)
        if finding.rule in _OF_WHOLE_FILES and finding.location
    }
    for fault in _faults(survey, policy):
        if fault.defect.rule in _OF_WHOLE_FILES:
            table = dataset.objects if fault.table == "objects" else dataset.images
            sources = np.unique(table.source[fault.defect.rows]).tolist()
            wanted |= {(fault.defect.rule, dataset.sources[s]) for s in sources if s >= 0}
    return (editor.complete(rule, file) for rule, file in sorted(wanted))


def _one_for_each_fault(fixes: Iterable[Fix]) -> Iterator[Fix]:
    seen = set()
    for fix in fixes:
        if fix.row is None or (fix.rule, fix.row) not in seen:
            seen.add((fix.rule, fix.row))
            yield fix


def _without_false_backgrounds(survey: Survey, fixes: Iterable[Fix]) -> list[Fix]:
    """Leave out an image that would lose all its objects, since it is not really background."""
    kept: list[Fix] = []
    drops: dict[int, dict[object, Fix]] = defaultdict(dict)
    for fix in fixes:
        if fix.drops and fix.image is not None:
            drops[fix.image].setdefault(fix.edits[0], fix)
        else:
            kept.append(fix)
    for image, of_image in drops.items():
        first, count = next(iter(of_image.values())), len(of_image)
        if count < survey.editor.count_records(image):
            kept += of_image.values()
            continue
        lost = "its only object" if count == 1 else f"all {counted(count, 'object')}"
        reason = f"it would lose {lost} and look like background: {first.reason}"
        safe = all(fix.safe for fix in of_image.values())
        kept.append(replace(survey.leave_out(first.rule, reason, image), safe=safe))
    return kept
