"""Watching the test that has asked for it, with the options of its markers."""

import inspect
from importlib import import_module
from typing import Any

import pytest

from detsan.api.extras import require_train_extra
from detsan.api.watching import sanitize
from detsan.errors import DetsanError
from detsan.findings import Policy, Report
from detsan.findings.policy import load_config, selectors
from detsan.findings.wording import suggestion
from detsan.sanitizer.runtime.imports import own_imports

_OPTIONS = ("strict", "expect", *inspect.signature(sanitize).parameters)


def watch_test(item: pytest.Item) -> Report:
    """Begin to watch the test, unless that has been done."""
    try:
        return _watch(item, _options_of(item))
    except DetsanError as error:
        raise pytest.fail.Exception(f"detsan: {error}", pytrace=False) from None


def _watch(item: pytest.Item, options: dict[str, Any]) -> Report:
    require_train_extra("watching a test", ("torch",))
    import_module("torch")  # first, since under `detsan run` this starts the suite
    with own_imports():
        from detsan.sanitizer.testing import with_pytest
        from detsan.sanitizer.testing.suite import Suite
        from detsan.sanitizer.testing.watched import ALWAYS_IGNORED, WatchedTest

    if test := with_pytest.watched_test(item):
        return test.report
    strict = load_config().choose("strict", options.pop("strict", None), False)
    expect = Policy(select=selectors(options.pop("expect", None))).select  # which checks the names
    test = WatchedTest(("error", "warning") if strict else ("error",), expect)
    options["ignore"] = [*selectors(options.get("ignore")), ALWAYS_IGNORED]
    if Suite.active and Suite.active.can_watch_test:
        watching = Suite.active.watching(test, item.nodeid, **options)
    else:
        watching = sanitize(**{"bundles": False, **options})
    with_pytest.begin(item, test, watching, warns=True)
    return test.report


def _options_of(item: pytest.Item) -> dict[str, Any]:
    """Merge the markers of the module, the class and the function. The closest wins."""
    options: dict[str, Any] = {}
    for marker in item.iter_markers("detsan"):
        if marker.args:
            raise DetsanError(f"the marker takes only keywords: {', '.join(_OPTIONS)}")
        options = {**marker.kwargs, **options}
    for name in options:
        if name not in _OPTIONS:
            raise DetsanError(f"the marker has no option {name!r}.{suggestion(name, _OPTIONS)}")
    return options
