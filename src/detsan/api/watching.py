"""Watching a command, or a block of code."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from detsan.api.extras import require_train_extra
from detsan.files import is_stream
from detsan.findings import Report
from detsan.findings.config import load_config
from detsan.overwriting import PAGE, REPORT, require_replaceable
from detsan.sanitizer.launcher.launch import launch
from detsan.sanitizer.runtime.own_imports import own_imports
from detsan.sanitizer.runtime.settings import CheckMode, OnError, Settings


def run(
    command: Sequence[str | Path],
    *,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    on_error: OnError | None = None,
    checks: CheckMode | None = None,
    bundles: bool | None = None,
    check_annotations: bool | None = None,
    rehearse: bool = False,
    sandbox: bool = True,
    report: str | Path | None = None,
    html: str | Path | None = None,
) -> Report:
    """Run a script or any command under the sanitizer, as `detsan run` does.

    In the result, `summary["exit_status"]` is the command's exit status, or -N if signal N killed
    it. The file `report` is kept up to date while the command runs. The annotation files that the
    command opens are checked in the background, unless `check_annotations` is False.

    `rehearse` cuts the run short and discards what it writes. That is refused where the kernel
    cannot protect the real files, unless `sandbox` is False.

    `html` is where to write a page with the findings, and with the first training and validation
    batches as the model got them.
    """
    settings = choose_settings(select, ignore, on_error, checks, bundles, check_annotations)
    settings = replace(settings, sandbox=sandbox)

    words = [command] if isinstance(command, str) else [str(word) for word in command]
    if report:
        require_replaceable(report, REPORT, [*words, html])
    if html is not None:
        require_replaceable(html, PAGE, words)

    def save(so_far: Report) -> None:
        if report and not is_stream(Path(report)):
            so_far.write(report)

    result = launch(words, settings, rehearse, save, None if html is None else Path(html))
    if report:
        result.write(report)
    return result


@contextmanager
def sanitize(
    *,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    on_error: OnError | None = None,
    checks: CheckMode | None = None,
    bundles: bool | None = None,
) -> Iterator[Report]:
    """Watch a block of code. Findings are added to the yielded report as they occur.

    An error raises `SanitizerError`, unless `on_error` is "report". Every hook is removed when
    the block ends.
    """
    require_train_extra("detsan.sanitize", ("torch",))
    with own_imports():
        from detsan.sanitizer import session

    with session.sanitize(choose_settings(select, ignore, on_error, checks, bundles)) as active:
        yield active.report


def choose_settings(
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    on_error: str | None = None,
    checks: str | None = None,
    bundles: bool | None = None,
    check_annotations: bool | None = None,
) -> Settings:
    """Build the settings. Arguments override the environment, which overrides pyproject.toml."""
    config = load_config()
    return Settings(
        policy=config.policy(select, ignore),
        on_error=config.choose("on-error", on_error, "stop"),
        checks=config.choose("checks", checks or os.environ.get("DETSAN_CHECKS") or None, "auto"),
        bundles=config.choose("bundles", bundles, True),
        box_format=config.values.get("box-format"),
        box_units=config.values.get("box-units"),
        num_classes=config.values.get("num-classes"),
        check_annotations=config.choose("check-annotations", check_annotations, True),
    )
