"""Showing findings and reports: as HTML in a notebook, and as text anywhere else."""

import base64
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detsan import notebooks
from detsan.findings.coverage import caveats, name_sources, what_was_watched
from detsan.findings.finding import Finding, Report
from detsan.findings.terminal import Terminal, describe_step, source_line, tally

_MAX_FINDINGS = 20
_MAX_UNFOLDED = 2
_MAX_ROWS = 20
_MAX_COLUMNS = 8


def show_finding(finding: Finding) -> None:
    """Show a finding in the middle of the script's own output."""
    if notebooks.can_display():
        _publish(finding_html(finding), as_text(lambda terminal: terminal.finding(finding)))
    else:
        with suppress(OSError, ValueError):  # stderr may be closed
            Terminal(sys.stderr).interject(finding)


def show_last_lines(report: Report) -> None:
    """Show what a watched block has found, proven and not seen.

    Its findings were shown before, so they are folded. They stay whole, since %%capture or
    clear_output() may have removed the first display.
    """
    if notebooks.can_display():
        text = as_text(lambda terminal: terminal.last_lines(report))
        _publish(report_html(report, is_folded=True), text)
    else:
        with suppress(OSError, ValueError):
            Terminal(sys.stderr).last_lines(report)


def finding_html(finding: Finding) -> str:
    return _render(findings=[_shown(finding)], report=None)


def report_html(report: Report, is_folded: bool = False) -> str:
    summary, is_watched = report.summary, "proofs" in report.summary
    remarks = caveats(summary)
    if is_watched and summary.get("annotations"):
        remarks.insert(0, f"Checked the annotations in {name_sources(summary['annotations'])}")
    return _render(
        report=report,
        findings=[_shown(finding) for finding in report.findings[:_MAX_FINDINGS]],
        unfolded=0 if is_folded else _MAX_UNFOLDED,
        tally=tally(report.findings),
        watched=what_was_watched(summary) if is_watched else "",
        figures={} if is_watched else _figures(summary),
        classes=_class_table(summary),
        remarks=remarks,
    )


def as_text(write: Callable[[Terminal], None]) -> str:
    write(Terminal(stream := io.StringIO(), may_color=False))
    return stream.getvalue().rstrip()


def _publish(html: str, text: str) -> None:
    for stream in sys.stdout, sys.stderr:  # or their text would come after ours
        stream.flush()
    notebooks.current_shell().display_pub.publish({"text/html": html, "text/plain": text})


def _render(**content: Any) -> str:
    from detsan.findings.templates import render  # a run in a terminal does not wait for Jinja

    return render("findings/display.html", **content)


def _shown(finding: Finding) -> dict[str, Any]:
    place, step = finding.location, describe_step(finding)
    return {
        "finding": finding,
        "place": " ".join(
            filter(None, [str(place.nearby()) if place else "", step and f"({step})"])
        ),
        "source": source_line(place) if place else "",
        "pictures": [*finding.pictures, *_saved_pictures(finding)],
    }


def _saved_pictures(finding: Finding) -> list[str]:
    """Return the picture in the finding's bundle, as a data URL."""
    with suppress(OSError):
        files = Path(finding.saved).glob("*.png") if finding.saved else ()
        return [f"data:image/png;base64,{base64.b64encode(f.read_bytes()).decode()}" for f in files]
    return []


def _figures(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the numbers of a summary, with those of its predictions, by their names."""
    return {
        name: f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
        for name, value in {**values, **values.get("predictions", {})}.items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }


def _class_table(summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the figures of each class, if the summary has them."""
    classes = summary.get("classes")
    if not isinstance(classes, dict):
        classes = {name: {"objects": n} for name, n in summary.get("objects_per_class", {}).items()}
    rows = {name: _figures(classes[name]) for name in list(classes)[:_MAX_ROWS]}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))[:_MAX_COLUMNS]
    return {"columns": columns, "rows": rows, "count": len(classes)} if rows else None
