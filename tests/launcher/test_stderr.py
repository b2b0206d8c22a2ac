"""The command's stderr passes through unchanged, and explains a failure that no check named."""

import fcntl
import io
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from types import SimpleNamespace

import pytest
from scripts import BIN, ENVIRONMENT, indices, only, run_command, run_script, write_script

from detsan.findings import RULES, Finding, Report
from detsan.findings.terminal import Terminal
from detsan.sanitizer.launcher.crashes import explain_failure

KERNEL = "Loss.cu:240: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."


def printing(text, status):
    return f"import sys; print({text!r}, file=sys.stderr); sys.exit({status})"


def test_another_frameworks_failure_is_explained(tmp_path):
    outcome = run_script(tmp_path, printing(KERNEL, 3))
    finding = only(outcome.report.findings, "label-out-of-range", "error")
    assert (outcome.status, finding.certainty) == (3, "likely")
    assert outcome.err.startswith(KERNEL)
    assert "error[label-out-of-range]: likely" in outcome.err


@pytest.mark.parametrize(
    "source",
    [
        printing(KERNEL, 0),
        printing("usage: train.py [-h]", 2),
        printing(KERNEL, 130),
        f"import os, sys; print({KERNEL!r}, file=sys.stderr); os.kill(os.getpid(), 15)",
        f"print({KERNEL!r}); raise SystemExit(1)",
    ],
    ids=["succeeds", "no error", "interrupted", "terminated", "on stdout"],
)
def test_what_is_not_explained(tmp_path, source):
    assert run_script(tmp_path, source).report.findings == []


def test_an_explanation_obeys_the_selection(tmp_path):
    assert run_script(tmp_path, printing(KERNEL, 1), "--ignore", "label").report.findings == []


def test_a_silent_native_crash_is_named(tmp_path):
    outcome = run_command(tmp_path, "--", "sh", "-c", "kill -SEGV $$")
    assert outcome.status == -signal.SIGSEGV
    assert "Segmentation fault" in only(outcome.report.findings, "uncaught-exception").message


def test_the_failure_is_found_after_more_text_than_is_kept(tmp_path):
    source = "import sys; sys.stderr.write(('.' * 999 + '\\n') * 20_000); " + printing(KERNEL, 1)
    outcome = run_script(tmp_path, source)
    assert outcome.err.count("." * 999 + "\n") == 20_000
    assert outcome.report.findings[0].evidence["lines"][0]["number"] == 20_001


@pytest.mark.slow
def test_an_exception_keeps_its_sample_and_gains_its_likely_cause(tmp_path):
    source = """
        import torch

        class Photos(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                if index == 2:
                    raise ValueError("x_max is less than or equal to x_min for bbox (5, 1, 5, 9)")
                return index

        list(torch.utils.data.DataLoader(Photos()))
    """
    [cause] = run_script(tmp_path, source).report.findings
    assert (cause.rule, cause.certainty, indices(cause)) == ("box-degenerate", "likely", [2])


def test_bytes_pass_through_unchanged(tmp_path):
    data = bytes(range(256))
    outcome = run_script(tmp_path, f"import os; os.write(2, {data})", text=False)
    assert outcome.err.startswith(data)


def test_a_terminal_keeps_its_size_and_its_line_ends(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 123, 0, 0))
    source = "import os, sys; print(*os.get_terminal_size(2), file=sys.stderr)"
    run_script(tmp_path, source, stderr=theirs, capture_output=False)
    assert os.read(ours, 1000).startswith(b"123 40\r\n")
    os.close(ours)
    os.close(theirs)


def test_a_process_that_is_left_running_is_neither_awaited_nor_cut_off(tmp_path):
    lingering = "(until [ -e go ]; do sleep 0.1; done; echo late >&2) > /dev/null & python -c pass"
    reading, writing = os.pipe()
    run_command(tmp_path, "--", "sh", "-c", lingering, stderr=writing, capture_output=False)
    os.close(writing)
    (tmp_path / "go").touch()
    with open(reading) as text:
        assert text.read().endswith("late\n")


def test_the_script_gets_a_broken_pipe_when_the_reader_has_gone(tmp_path):
    write_script(tmp_path, "import os\nwhile True: os.write(2, bytes(1000))")
    reading, writing = os.pipe()
    os.close(reading)
    command = [BIN / "detsan", "run", "train.py"]
    assert subprocess.run(command, cwd=tmp_path, stderr=writing, timeout=60).returncode
    os.close(writing)


def test_streams_that_share_a_pipe_keep_their_order(tmp_path):
    source = "import os; [os.write(1 + n % 2, b'%d ' % n) for n in range(400)]"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "capture_output": False}
    assert run_script(tmp_path, source, **streams).out.split()[:400] == list(map(str, range(400)))


def test_a_log_file_stays_the_scripts_own_and_earlier_runs_are_not_read(tmp_path):
    (tmp_path / "log").write_text("MemoryError\n")
    with open(tmp_path / "log", "a") as log:
        source = "import os; os.fsync(2); " + printing(KERNEL, 1)
        outcome = run_script(tmp_path, source, stderr=log, capture_output=False)
    finding = only(outcome.report.findings, "label-out-of-range")
    assert finding.evidence["lines"][0]["number"] == 2


def test_a_closed_stderr(tmp_path):
    command = f"exec {BIN / 'detsan'} run -- python -c pass 2>&-"
    assert subprocess.run(command, shell=True, cwd=tmp_path, env=ENVIRONMENT).returncode == 0


HANDLED = """
    import sys, traceback
    try:
        raise {}
    except Exception:
        traceback.print_exc()
    {}
    sys.exit(99)
"""
STEP = "import torch; torch.ones(1, requires_grad=True).sum().backward()"


@pytest.mark.slow
@pytest.mark.parametrize(("error", "then"), [("ImportError('apex')", ""), ("MemoryError", STEP)])
def test_a_handled_error_is_not_the_cause_of_an_exit_on_purpose(tmp_path, error, then):
    assert run_script(tmp_path, HANDLED.format(error, then)).report.findings == []


def test_an_unknown_exception_without_torch_is_still_an_error(tmp_path):
    finding = only(run_script(tmp_path, "{}['oops']").report.findings, "uncaught-exception")
    assert "KeyError: 'oops'" in finding.message


def test_the_help_does_not_suggest_detsan_run(tmp_path):
    printed = run_script(tmp_path, printing(KERNEL, 1)).err
    finding, _, _ = printed.partition("detsan: 1 error")
    assert "help:" in finding
    assert "detsan run" not in finding


@pytest.mark.parametrize("rule", RULES)
def test_what_we_printed_is_not_read_as_the_crash(rule):
    text = io.StringIO()
    Terminal(text).finding(Finding(rule, "something", "warning"))
    stderr = SimpleNamespace(tail=lambda: (text.getvalue().encode(), 0))
    assert explain_failure(1, stderr, Report([], {"steps": 0, "processes": 0}), []) == []


def test_the_tail_of_a_log_file_is_the_same_each_time(tmp_path):
    source = """
import os
from detsan.sanitizer.launcher.process import follow_stderr
stderr = follow_stderr()
os.write(2, b"this run\\n")
stderr.close()
print([stderr.tail(), stderr.tail()])
"""
    (log := tmp_path / "log").write_text("an earlier run\n")
    with log.open("a") as stream:
        printed = subprocess.check_output([sys.executable, "-c", source], stderr=stream, text=True)
    assert printed.strip() == str([(b"this run\n", 1)] * 2)
