"""Stalls, on a clock that runs fifty times too fast."""

import signal

import pytest
from scripts import indices, is_blamed, run_script

PRELUDE = """
    import bdb, glob, os, signal, threading, time, torch
    from torch.utils.data import DataLoader, Dataset
    from detsan.sanitizer.checks import stalls

    stalls._POLL_S = 0.02
    LONG = 1.1

    class Data(Dataset):
        def __init__(self, wait=None, at=5):
            self.wait, self.at = wait, at

        def __len__(self):
            return 8

        def __getitem__(self, index):
            time.sleep(0.02)
            if self.wait and index == self.at:
                self.wait()
            return index
"""


@pytest.mark.slow
def test_a_stall_gets_its_line_and_its_sample_and_ctrl_c_repeats_them(tmp_path):
    script = """
    SHOWN = os.environ["DETSAN_RUN"] + "/live/*.shown"  # one file per printed finding

    def hang():
        while len(glob.glob(SHOWN)) < 1: time.sleep(0.05)  # blame

    def hang_until_ctrl_c():
        threading.Timer(0.45, os.kill, [os.getpid(), signal.SIGINT]).start()
        time.sleep(60)  # blame

    list(DataLoader(Data(hang), 2, num_workers=2))
    stalls._TIMES_FOR_SLOW_WORK = 1.5  # a function's name only makes detsan wait longer

    def evaluate(batch):
        while 2 in batch and len(glob.glob(SHOWN)) < 2: time.sleep(0.05)  # blame

    for batch in DataLoader(Data(), 2):
        evaluate(batch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    list(DataLoader(Data(hang_until_ctrl_c, at=6), 2))
    """
    outcome = run_script(tmp_path, PRELUDE + script)
    findings = outcome.report.findings
    assert [(f.rule, f.severity, indices(f)) for f in findings] == [
        ("run-stalled", "warning", [5]),
        ("run-stalled", "note", []),
        ("run-stalled", "note", [6]),
    ]
    assert all(is_blamed(finding, tmp_path) for finding in findings)
    assert "in hang_until_ctrl_c, loading Data[6]" in outcome.err
    assert outcome.status == -signal.SIGINT


@pytest.mark.slow
def test_waits_that_are_no_stall(tmp_path):
    script = """
    def save_checkpoint():
        time.sleep(LONG)

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(LONG)
            self.set_continue()

    def suspend():
        os.system(f"kill -STOP {os.getpid()}; sleep {LONG}; kill -CONT {os.getpid()}")

    waits = [save_checkpoint, Debugger().set_trace, suspend, int]
    for batch, wait in zip(DataLoader(Data(), 2), waits):
        wait()
    time.sleep(LONG)  # the loop was left before its loader ran out
    list(DataLoader(Data(lambda: time.sleep(LONG), at=0), 2))  # it fills a cache
    assert threading.active_count() == 1
    """
    outcome = run_script(tmp_path, PRELUDE + script)
    assert (outcome.status, outcome.report.findings) == (0, [])


@pytest.mark.slow
def test_the_watching_thread_does_not_keep_the_first_steps_kernels(tmp_path):
    script = """
    import torch

    weight = torch.ones(1, requires_grad=True)
    for batch in torch.utils.data.DataLoader(range(32)):
        (weight * batch).sum().backward()
    print(torch._C._dispatch_has_kernel_for_dispatch_key("aten::stack", "BackendSelect"))
    """
    assert run_script(tmp_path, script).out == "False\n"
