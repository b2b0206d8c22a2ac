"""`detsan run` around pytest and unittest. One process runs both, since starting torch is slow."""

import pytest
from scripts import ENVIRONMENT, run_script

TESTS = """
import contextlib, unittest
import pytest, torch
from suite_kit import *

def test_error():
    train()
    look_up(3)

def test_valid():
    train()

def test_swallowed():
    for _ in range(10):
        with contextlib.suppress(BaseException):
            train(scale=0)

@pytest.mark.parametrize("_", range(2))
def test_warning(_):
    train(40, clears=False)

def test_expected():
    with pytest.raises(IndexError):
        torch.zeros(1)[torch.tensor([1])]

@pytest.mark.xfail(raises=IndexError, strict=True)
def test_known_to_fail():
    torch.zeros(2)[torch.tensor([2])]

@pytest.mark.detsan(expect="loss-broadcast")
def test_marked():
    broadcast()

def test_own_failure():
    assert 1 == 2

class Case(unittest.TestCase):
    def test_a_error(self):
        look_up(4)

    def test_b_expected(self):
        self.assertRaises(IndexError, look_up, 5)
        train()
"""
RUNNER = """
    import pytest, unittest
    pytest.main(["-p", "detsan.pytest_plugin", "-rA", "--show-capture=no", "test_user.py"])
    unittest.main("test_user", argv=["unittest", "-v"], exit=False)
    from suite_kit import broadcast
    broadcast()
"""


@pytest.mark.slow
def test_each_test_has_its_own_verdict_and_the_report_has_all_findings(tmp_path):
    (tmp_path / "test_user.py").write_text(TESTS)
    outcome = run_script(
        tmp_path, RUNNER, env=ENVIRONMENT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    failed = [line.split()[1] for line in outcome.out.splitlines() if line.startswith("FAILED")]
    names = ["test_error", "test_swallowed", "test_own_failure", "Case::test_a_error"]
    assert failed == [f"test_user.py::{name}" for name in names]
    assert "4 failed, 6 passed, 1 xfailed" in outcome.out
    assert "AssertionError: error[index-out-of-bounds]: index 4" in outcome.err
    assert "FAILED (failures=1)" in outcome.err

    index, nan, uncleared, afterwards = outcome.report.findings
    assert (index.rule, index.count) == ("index-out-of-bounds", 3)
    assert index.notes[-1].endswith("test_user.py::test_error.")
    assert (nan.rule, nan.step) == ("non-finite-value", 0)
    assert (uncleared.rule, uncleared.count) == ("gradients-not-cleared", 2)
    assert f"\nwarning[gradients-not-cleared]: {uncleared.message}" in outcome.err
    assert (afterwards.rule, afterwards.count) == ("loss-broadcast", 1)
    assert outcome.report.summary["processes"] == 1
    assert outcome.report.summary["steps"] > 90
    assert outcome.status == 1
