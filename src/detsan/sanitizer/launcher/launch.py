"""Runs one command under the sanitizer, and builds its report."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from detsan.errors import DetsanError
from detsan.findings import Finding, Report
from detsan.findings.display import show_finding
from detsan.findings.proofs import LEARNING, Proof, ProofResult
from detsan.findings.terminal import Terminal
from detsan.sanitizer.ideal import HAS_TARGETS
from detsan.sanitizer.launcher.collector import Collector
from detsan.sanitizer.launcher.crashes import STOPPED_BY_USER, explain_failure, put_first
from detsan.sanitizer.launcher.merge import (
    merge_entries,
    read_old_pythons,
    summarize,
)
from detsan.sanitizer.launcher.process import follow_stderr, run_child, watched_environment
from detsan.sanitizer.launcher.trial import run_trial
from detsan.sanitizer.previews.page import RunPage
from detsan.sanitizer.rehearsal.scratch import rehearsal_files
from detsan.sanitizer.runtime.journal import Entry, read_journals
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.trace import TraceResult


def launch(
    words: Sequence[str],
    settings: Settings,
    rehearse: bool,
    on_change: Callable[[Report], None],
    html: Path | None = None,
) -> Report:
    """Run the command. `on_change` gets the report so far whenever it may have changed."""
    command = _resolve_command(words)
    settings = replace(settings, previews=html is not None)
    folder = SharedFolder.create(command)
    try:
        with RunPage(html, words, folder, settings) as page:
            return _watch(command, folder, settings, rehearse, on_change, page)
    finally:
        folder.clean_up()


def _watch(
    command: list[str],
    folder: SharedFolder,
    settings: Settings,
    rehearse: bool,
    on_change: Callable[[Report], None],
    page: RunPage,
) -> Report:
    started = time.monotonic()
    with closing(Collector(folder, settings)) as collector:
        scratch = rehearsal_files(command, folder, settings.sandbox) if rehearse else nullcontext()
        with scratch as files, closing(follow_stderr()) as stderr:
            settings = replace(settings, scratch=files.scratch if files else None)
            folder.settings.write_text(settings.to_json())
            environment = watched_environment(folder, settings.scratch)
            enter_sandbox = files.enter_sandbox if files else None
            poll = _poller(folder, settings, collector, on_change, page)
            status = run_child(command, environment, stderr, poll, enter_sandbox)
            report, entries = _collect(folder, settings, status)
            if files:
                report.summary["changed_files"] = files.watch.changed(page.path)
        if files:
            report.summary["not_seen"] += files.not_seen(stderr.tail()[0])
        causes = explain_failure(status, stderr, report, read_journals(folder))
        for finding in put_first(list(settings.policy.apply(causes)), report):
            show_finding(finding)
        _print_new(entries, folder)  # their processes died, or left it to us to print them
        collector.finish(report, wait=status not in STOPPED_BY_USER, is_rehearsal=rehearse)
    report.summary |= {"exit_status": status, "rehearsal": rehearse}
    learning = None
    if rehearse:
        on_change(report)
        seconds = time.monotonic() - started
        learning = _learning(command, settings, report, collector.trace.result, folder, seconds)
    collector.add_proofs(report, learning)
    page.finish(report, _describe_status(status), collector.pictures)
    return report


def _poller(
    folder: SharedFolder,
    settings: Settings,
    collector: Collector,
    on_change: Callable[[Report], None],
    page: RunPage,
) -> Callable[[], None]:
    """Return the function that keeps the report and the page up to date while the command runs."""
    last_state: object = None

    def so_far(collected: list[Finding]) -> Report:
        report = _collect(folder, settings)[0]
        report.findings += collected
        return report

    def poll() -> None:
        nonlocal last_state
        with suppress(OSError, DetsanError):  # the final report will say what is wrong
            folder.mark_alive()
            for process in read_old_pythons(folder, settings.policy):  # they print nothing
                _print_new(process.entries.values(), folder)
            collected = collector.poll()
            size = sum(path.stat().st_size for path in folder.live.glob("*.journal"))
            if (size, collected) != last_state:
                last_state = size, collected
                on_change(so_far(collected))
            page.update(partial(so_far, collected))

    return poll


def _collect(
    folder: SharedFolder, settings: Settings, status: int | None = None
) -> tuple[Report, list[Entry]]:
    processes = read_journals(folder) + read_old_pythons(folder, settings.policy)
    entries = [e for e in merge_entries(processes, status) if settings.policy.wants(e.finding.rule)]
    findings = [_with_relative_paths(entry.finding) for entry in entries]
    return Report(findings, summarize(processes, bool(settings.scratch))), entries


def _print_new(entries: Iterable[Entry], folder: SharedFolder) -> None:
    for entry in entries:
        if folder.claim(entry.key):
            show_finding(entry.finding)


def _learning(
    command: list[str],
    settings: Settings,
    report: Report,
    trace: TraceResult | None,
    folder: SharedFolder,
    rehearsal_s: float,
) -> ProofResult:
    """Make the proof with ideal outputs, if the rehearsal has shown that it can be made."""
    if not settings.tries_ideal_outputs:
        reason = "its rules are ignored"
    elif report.summary["exit_status"] or report.errors:
        reason = "the rehearsal failed"
    elif not report.summary["steps"]:
        reason = "the rehearsal saw no training step"
    elif not (folder.is_claimed(HAS_TARGETS) or (trace and trace.are_targets_encoded)):
        reason = "no boxes were found in the batches, or in the annotation files"
    else:
        Terminal(sys.stderr).status("starting the command again, to try ideal outputs")
        return run_trial(command, settings, trace, rehearsal_s, report.summary)
    return ProofResult(Proof(LEARNING, "not made", reason))


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"The command ended with exit status {status}."
    names = {number.value: number.name for number in signal.Signals}
    return f"The command was ended by {names.get(-status, f'signal {-status}')}."


def _with_relative_paths(finding: Finding) -> Finding:
    return replace(
        finding,
        location=finding.location and finding.location.nearby(),
        origin=finding.origin and finding.origin.nearby(),
    )


def _resolve_command(words: Sequence[str]) -> list[str]:
    """Put an interpreter before a script or `-m module`; leave any other command as it is."""
    if not words or list(words) == ["-m"]:
        raise DetsanError("nothing to run: give a script, -m MODULE, or -- and a command")
    first = words[0]
    if first == "-m" or (first.endswith(".py") and os.path.isfile(first)):
        return [_interpreter(), *words]
    if shutil.which(first):
        return list(words)
    if os.path.exists(first):
        raise DetsanError(f"{first} is neither a Python script nor an executable")
    raise DetsanError(f"no such script or command: {first}")


def _interpreter() -> str:
    """Return our own Python, or the one on PATH if ours has no torch, as after a pipx install."""
    if find_spec("torch"):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable
