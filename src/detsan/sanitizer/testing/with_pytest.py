"""The pytest hooks that end a watched test, and give its verdict to pytest.

They are registered with the first test that is watched.
"""

import io
import warnings
from collections.abc import Generator
from contextlib import AbstractContextManager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from detsan.findings import Finding, Report
from detsan.sanitizer.runtime.patches import Function, Patches
from detsan.sanitizer.testing.suite import Suite
from detsan.sanitizer.testing.watched import WatchedTest, described, without_our_frames

_NAME = "detsan-watched-tests"


@dataclass
class _Open:
    test: WatchedTest
    warns: bool
    has_run: bool = False  # each subtest gets a report before that


class _Hooks:
    def __init__(self) -> None:
        self.open: dict[pytest.Item, _Open] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self) -> None:
        if Suite.active:  # for what has no session of its own, such as a doctest
            Suite.active.start()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if item in self.open:
            self.open[item].has_run = True

    def pytest_runtest_makereport(self, item: pytest.Item, call: "pytest.CallInfo[None]") -> None:
        """Change the outcome before the report is made. Only here is a TestCase's known."""
        if (watched := self.open.get(item)) is None:
            return
        if watched.has_run or (call.when == "setup" and call.excinfo):
            self._conclude(item, call)
        elif call.excinfo:
            without_our_frames(call.excinfo.tb)

    def _conclude(self, item: pytest.Item, call: "pytest.CallInfo[None]") -> None:
        watched = self.open.pop(item)
        with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            verdict = watched.test.end(call.excinfo.value if call.excinfo else None)
        if verdict.failure:
            fail = partial(pytest.fail, verdict.failure, pytrace=False)
            call.excinfo = pytest.CallInfo.from_call(fail, call.when).excinfo
        elif verdict.passes and call.when == "call":
            call.excinfo = None
        texts = [*map(described, verdict.others), output.getvalue()]
        item.add_report_section(call.when, "detsan", "\n\n".join(filter(None, texts)))
        for finding in verdict.others:
            if watched.warns and finding.severity == "warning":
                _warn(item, finding)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if watched := self.open.pop(item, None):  # as with --setup-only
            watched.test.end(None)

    def pytest_sessionfinish(self) -> None:
        while self.open:  # after Ctrl-C
            self.open.popitem()[1].test.end(KeyboardInterrupt())
        if Suite.active:
            Suite.active.start()


def watched_test(item: pytest.Item) -> WatchedTest | None:
    watched = _hooks_of(item).open.get(item)
    return watched.test if watched else None


def begin(
    item: pytest.Item, test: WatchedTest, watching: AbstractContextManager[Report], warns: bool
) -> None:
    """Watch until the test's function has run. With `warns`, pytest's summary gets the warnings."""
    test.begin(watching)
    _hooks_of(item).open[item] = _Open(test, warns)


def watch_pytest(suite: Suite, patches: Patches) -> None:
    """Watch every test, under `detsan run`. That needs no entry point, which pipx would hide."""

    def beginning(original: Function) -> Function:
        def setup(item: pytest.Function) -> None:
            __tracebackhide__ = True
            if suite.can_watch_test:
                test = WatchedTest.under(suite.settings)
                begin(item, test, suite.watching(test, item.nodeid), warns=False)
                if _is_expected_to_fail(item):
                    test.expectations.stand_aside()
            original(item)

        return setup

    patches.wrap(pytest.Function, "setup", beginning)


def _hooks_of(item: pytest.Item) -> _Hooks:
    plugins = item.config.pluginmanager
    if not isinstance(hooks := plugins.get_plugin(_NAME), _Hooks):
        plugins.register(hooks := _Hooks(), _NAME)
    return hooks


def _is_expected_to_fail(item: pytest.Function) -> bool:
    def applies(mark: Any) -> bool:
        return any(mark.args or [mark.kwargs.get("condition", True)])

    is_case = getattr(item.obj, "__unittest_expecting_failure__", False)
    return is_case or any(map(applies, item.iter_markers("xfail")))


def _warn(item: pytest.Item, finding: Finding) -> None:
    """Put it in pytest's summary, past the filters: `-W error` is about deprecations."""
    place = finding.location.nearby() if finding.location else None
    sample = f" ({finding.samples[0]})" if finding.samples else ""
    warning = UserWarning(f"detsan[{finding.rule}]: {finding.message}{sample}. {finding.help}")
    file, line = (place.file, place.line or 0) if place else (item.location[0], 0)
    message = warnings.WarningMessage(warning, UserWarning, file, line)
    details = {"warning_message": message, "when": "runtest", "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs={**details, "nodeid": item.nodeid})
