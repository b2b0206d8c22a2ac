"""The fixture `detsan_report` and the marker `detsan`, each of which watches one test.

pytest loads this wherever detsan is installed. So it imports nothing until a test asks for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from detsan.findings import Report


def pytest_configure(config: Any) -> None:
    config.addinivalue_line(
        "markers",
        "detsan(strict=False, expect=None, **options): watch this test with detsan. An error "
        "fails it, and under `strict` a warning. `expect` names rules that it must give. The "
        "other options are those of detsan.sanitize.",
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Begin before the test's fixtures, which often build its model and load its weights."""
    if item.get_closest_marker("detsan") or "detsan_report" in getattr(item, "fixturenames", ()):
        _watch(item)


@pytest.fixture
def detsan_report(request: pytest.FixtureRequest) -> Report:
    """Watch this test with detsan, and give the report of its findings so far."""
    return _watch(request.node)


def _watch(item: pytest.Item) -> Report:
    from detsan.api.testing import watch_test

    return watch_test(item)
