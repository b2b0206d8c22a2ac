"""However a watched process ends, the report says what it saw."""

import signal
from functools import partial

import pytest
import scripts
from scripts import PLAIN_ENVIRONMENT, indices, is_blamed, only

run_script = partial(scripts.run_script, env=PLAIN_ENVIRONMENT)

LOOP = """
    import ctypes, os, sys
    import torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([index, -1])

    def main():
        for batch in torch.utils.data.DataLoader(Numbers(), 2):
            if 4 in batch:
                {}

    if __name__ == "__main__":
        {}
"""


def run_loop(folder, step, *options, start="main()"):
    return run_script(folder, LOOP.format(step, start), *options)


@pytest.mark.slow
def test_an_error_stops_the_script_without_a_traceback(tmp_path):
    outcome = run_loop(tmp_path, "torch.zeros(4)[batch]  # blame")
    assert outcome.status == 1
    assert is_blamed(only(outcome.report.findings, "index-out-of-bounds"), tmp_path)
    assert "Traceback" not in outcome.err
    assert outcome.err.count("--> train.py") == 1
    assert (
        outcome.err.splitlines()[-1] == "detsan: watched 1 process, 0 training steps and 6 samples"
    )


@pytest.mark.slow
def test_findings_survive_a_segfault_which_gets_its_line(tmp_path):
    outcome = run_loop(tmp_path, "torch.zeros(9)[batch] = 1; ctypes.string_at(0)  # blame")
    warning, crash = outcome.report.findings
    assert outcome.status == -signal.SIGSEGV
    assert (warning.rule, crash.rule) == ("index-negative", "uncaught-exception")
    assert is_blamed(crash, tmp_path)
    assert (crash.step, crash.evidence["batch"]) == (2, [4, 5])


@pytest.mark.slow
def test_a_bare_except_and_a_kill_lose_nothing(tmp_path):
    step = "exec('try: torch.zeros(4)[batch]\\nexcept: os.kill(os.getpid(), 9)')"
    outcome = run_loop(tmp_path, step)
    assert outcome.status == -signal.SIGKILL
    only(outcome.report.findings, "index-out-of-bounds", "error")
    assert "error[index-out-of-bounds]" in outcome.err


@pytest.mark.slow
def test_reporting_runs_to_the_end_and_exits_1(tmp_path):
    outcome = run_loop(tmp_path, "torch.zeros(4)[batch]", "--on-error", "report", "--no-bundles")
    assert (outcome.status, outcome.report.summary["exit_status"]) == (1, 0)
    assert outcome.report.summary["samples"] == 8
    assert not (tmp_path / ".detsan").exists()


@pytest.mark.slow
def test_the_configuration_file_can_make_a_warning_stop_the_run(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.detsan]\nseverity = {index-negative = "error"}')
    outcome = run_loop(tmp_path, "torch.zeros(9)[batch] = 1")
    only(outcome.report.findings, "index-negative", "error")
    assert outcome.report.summary["samples"] == 6


@pytest.mark.slow
def test_an_exception_keeps_its_traceback_without_our_frames(tmp_path):
    outcome = run_loop(tmp_path, "torch.nn.Linear(3, 1)(batch.float())  # blame")
    assert outcome.status == 1
    assert is_blamed(only(outcome.report.findings, "uncaught-exception"), tmp_path)
    assert "Traceback" in outcome.err
    assert "sanitizer" not in outcome.err


@pytest.mark.slow
def test_an_exception_that_a_framework_turns_into_an_exit(tmp_path):
    outcome = run_loop(
        tmp_path, "1 / 0", start="exec('try: main()\\nexcept Exception: sys.exit(5)')"
    )
    assert outcome.status == 5
    assert only(outcome.report.findings, "uncaught-exception").step == 2


@pytest.mark.slow
def test_a_spawned_worker_names_its_sample(tmp_path):
    source = """
        import torch

        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return torch.zeros(5)[torch.tensor([index])]  # blame

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("spawn")
            list(torch.utils.data.DataLoader(Numbers(), num_workers=1))
    """
    finding = only(run_script(tmp_path, source).report.findings, "index-out-of-bounds")
    assert is_blamed(finding, tmp_path)
    assert (indices(finding), finding.step) == ([5], 5)


@pytest.mark.slow
def test_a_caught_exit_is_no_error_and_keeps_nothing_alive(tmp_path):
    source = """
        import gc, sys, threading, weakref
        import torch

        def attempt():
            global weight
            tensor = torch.ones(1)
            weight = weakref.ref(tensor)
            try:
                1 / 0
            except ZeroDivisionError:
                sys.exit(2)

        gc.disable()
        try:
            attempt()
        except SystemExit:
            pass
        print("freed", weight() is None)
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        try:
            attempt()
        except SystemExit as leaving:
            kept = leaving
        torch.nn.Linear(2, 1)(torch.ones(2)).backward()
    """
    outcome = run_script(tmp_path, source)
    assert (outcome.status, outcome.report.findings, outcome.out) == (0, [], "freed True\n")
    assert "Exception ignored" not in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "status"),
    [("kept = leaving; raise", 5), ("sys.exit(leaving.code)", 5), ("sys.exit(0)", 0)],
)
def test_an_exit_that_is_caught_and_followed_by_another(tmp_path, handler, status):
    inner = "try: main()\\n except Exception: sys.exit(5)"
    start = f"exec('try:\\n {inner}\\nexcept SystemExit as leaving: {handler}')"
    outcome = run_loop(tmp_path, "1 / 0  # blame", start=start)
    assert outcome.status == status
    assert [is_blamed(error, tmp_path) for error in outcome.report.errors] == [True] * bool(status)


PARENT = """
    import multiprocessing, subprocess, sys
    import torch

    def train():
        torch.nn.Linear(2, 1)(torch.ones(2)).backward()

    def crash():
        train()
        1 / 0

    def probe(**options):
        command = [sys.executable, "-c", "import torch, no_such_package"]
        print(subprocess.run(command, capture_output=True, text=True, **options).stderr)

    child = multiprocessing.get_context("fork").Process(target=crash)
    {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "status", "severities"),
    [
        ("probe()", 0, ["note"]),
        ("probe(); crash()", 1, ["note", "error"]),
        ("probe(); train(); raise subprocess.CalledProcessError(1, 'probe')", 1, ["error"]),
        ("child.start(); child.join()", 0, ["warning"]),
        ("child.start(); child.join(); sys.exit(child.exitcode)", 1, ["error"]),
    ],
)
def test_a_childs_failure_is_an_error_unless_its_parent_continues(
    tmp_path, action, status, severities
):
    outcome = run_script(tmp_path, PARENT.format(action))
    assert outcome.status == status
    assert [finding.severity for finding in outcome.report.findings] == severities
    assert "uncaught-exception" not in outcome.out


@pytest.mark.slow
def test_a_shell_that_hides_the_status_does_not_hide_the_error(tmp_path):
    command = ("--", "sh", "-c", "python train.py | cat")
    outcome = run_script(tmp_path, "import torch; 1 / 0", command=command)
    assert outcome.status == 1
    only(outcome.report.findings, "uncaught-exception", "error")
