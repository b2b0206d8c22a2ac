"""What a watched process writes to its journal reaches the report, and nowhere else."""

import signal

import pytest
from scripts import is_blamed, only, run_script


def test_assumptions_are_replaced_by_key_and_merged_over_processes(tmp_path):
    source = """
        import os, pathlib
        from detsan.sanitizer.runtime.journal import Journal
        from detsan.sanitizer.runtime.shared_folder import SharedFolder

        for rank in range(2):
            journal = Journal(SharedFolder(pathlib.Path(os.environ["DETSAN_RUN"])))
            journal.assumption("boxes are xyxy", key="boxes")
            journal.assumption("3 classes", key="classes")
            journal.assumption("boxes are cxcywh", key="boxes")
    """
    outcome = run_script(tmp_path, source)
    assert outcome.report.summary["assumed"] == ["boxes are cxcywh", "3 classes"]
    assert outcome.err.endswith(
        ". Assumed: boxes are cxcywh; 3 classes. Not seen: no process imported torch\n"
    )


# Closes every descriptor, and gives each number that was open to a file of the script.
REUSE_DESCRIPTORS = """
    import ctypes, os, sys, torch

    def epoch():
        list(torch.utils.data.DataLoader([1, 2]))

    def is_open(descriptor):
        return os.path.exists(f"/dev/fd/{descriptor}")

    epoch()
    taken = list(filter(is_open, range(3, 1024)))
    os.closerange(3, 1024)
    own = os.open("own.bin", os.O_WRONLY | os.O_CREAT)
    for descriptor in taken:
        os.dup2(own, descriptor)
    epoch()
    assert taken and all(map(is_open, taken))
"""


@pytest.mark.slow
def test_a_reused_descriptor_is_never_written_and_progress_continues(tmp_path):
    outcome = run_script(tmp_path, REUSE_DESCRIPTORS)
    assert (outcome.status, outcome.report.findings) == (0, [])
    assert (tmp_path / "own.bin").read_bytes() == b""
    assert outcome.report.summary["samples"] == 4


@pytest.mark.slow
def test_a_crash_after_that_still_gets_its_line(tmp_path):
    outcome = run_script(tmp_path, f"{REUSE_DESCRIPTORS}    ctypes.string_at(0)  # blame\n")
    assert outcome.status == -signal.SIGSEGV
    assert is_blamed(only(outcome.report.findings, "uncaught-exception"), tmp_path)
    assert (tmp_path / "own.bin").read_bytes() == b""


@pytest.mark.slow
@pytest.mark.parametrize("closes", [False, True])
def test_the_scripts_own_faulthandler_keeps_its_file(tmp_path, closes):
    source = f"""
        import ctypes, faulthandler, os, torch

        if {closes}:
            os.closerange(3, 1024)
        faulthandler.enable(open("crash.log", "w"))
        list(torch.utils.data.DataLoader([1, 2]))
        ctypes.string_at(0)
    """
    run_script(tmp_path, source)
    assert "Segmentation fault" in (tmp_path / "crash.log").read_text()
