"""Watching a command or a block of code, and looking into a failure afterwards."""

import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from detsan.api.extras import require_train_extra
from detsan.crashlogs import Scan, diagnose, read_lines
from detsan.errors import DetsanError
from detsan.files import is_stream
from detsan.findings import Report
from detsan.findings.policy import load_config
from detsan.overwriting import PAGE, REPORT, require_replaceable
from detsan.sanitizer.launcher.launch import launch
from detsan.sanitizer.runtime.imports import own_imports
from detsan.sanitizer.runtime.settings import CheckMode, OnError, Settings

if TYPE_CHECKING:
    from detsan.sanitizer.bundles.replay import Replay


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
    check_annotations: bool | None = None,
    html: str | Path | None = None,
) -> Iterator[Report]:
    """Watch a block of code, as `run` watches a script, and with its options.

    Findings are added to the yielded report as they occur. An error raises `SanitizerError`, unless
    `on_error` is "report". When the block ends, the hooks are removed, the report gets its summary
    and its proofs, and stderr or the notebook shows what was watched.
    """
    require_train_extra("detsan.sanitize", ("torch",))
    with own_imports():
        from detsan.sanitizer import block

    settings = choose_settings(select, ignore, on_error, checks, bundles, check_annotations)
    if html is not None:
        require_replaceable(html, PAGE)
    with block.sanitize(settings, None if html is None else Path(html).absolute()) as report:
        yield report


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


def replay(bundle: str | Path) -> "Replay":
    """Read a bundle, and reproduce its finding on the CPU. No pickle is executed.

    The result has the `finding`, whether it was `reproduced`, the `batch`, and the `inputs` of
    the operator or the model.
    """
    require_train_extra("detsan replay", ("torch",))
    from detsan.sanitizer.bundles.replay import replay_bundle

    return replay_bundle(Path(bundle))


def explain(
    *logs: str | Path, select: Iterable[str] | None = None, ignore: Iterable[str] | None = None
) -> Report:
    """Find the first real failure in the logs of one run, and list its most likely cause first.

    Args:
        logs: Files, plain or gzipped. "-" is standard input.
    """
    if not logs:
        raise DetsanError("pass at least one log to explain")
    policy = load_config().policy(select, ignore)
    scan = Scan()
    for log in logs:
        try:
            with sys.stdin.buffer if log == "-" else open(log, "rb") as file:
                scan.read(read_lines(file, "stdin" if log == "-" else str(log)))
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DetsanError(f"cannot read {log}: {reason}") from error
    return Report(policy.apply(diagnose(scan)), {"logs": len(logs), "lines": scan.lines})
