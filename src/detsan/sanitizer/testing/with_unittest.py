"""Giving each test of unittest's runner a session of its own, under `detsan run`."""

from types import ModuleType
from typing import Any

from detsan.sanitizer.runtime.patches import Function, Patches
from detsan.sanitizer.testing.suite import Suite
from detsan.sanitizer.testing.watched import WatchedTest

__unittest = True  # unittest leaves this file out of its tracebacks


def watch_unittest(suite: Suite, patches: Patches, unittest: ModuleType) -> None:
    open_tests: dict[int, WatchedTest] = {}  # by the id of the case

    def running(original: Function) -> Function:
        def run(case: Any, *args: Any, **kwargs: Any) -> Any:
            if not suite.can_watch_test:
                return original(case, *args, **kwargs)
            test = open_tests[id(case)] = WatchedTest.under(suite.settings)
            test.begin(suite.watching(test, case.id()))
            if _is_expected_to_fail(case):
                test.expectations.stand_aside()
            try:
                return original(case, *args, **kwargs)
            finally:
                if open_tests.pop(id(case), None):  # it was skipped, or its setUp failed
                    test.end(None)
                suite.start()

        return run

    def judging(original: Function) -> Function:
        def call(case: Any, method: Function) -> None:
            if (test := open_tests.pop(id(case), None)) is None:
                original(case, method)
                return
            try:
                original(case, method)
            except BaseException as error:
                if not (failure := test.end(error).failure):
                    raise
            else:
                failure = test.end(None).failure
            if failure:
                raise case.failureException(failure)

        return call

    patches.wrap(unittest.TestCase, "run", running)
    if hasattr(unittest.TestCase, "_callTestMethod"):
        patches.wrap(unittest.TestCase, "_callTestMethod", judging)


def _is_expected_to_fail(case: Any) -> bool:
    method = getattr(case, case._testMethodName, None)
    return any(getattr(each, "__unittest_expecting_failure__", False) for each in (case, method))
