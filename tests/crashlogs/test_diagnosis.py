"""Which of a log's errors is the crash, and which are no crash at all."""

import io
import time

import pytest

from detsan.crashlogs import Scan, diagnose, read_lines

LABEL = "IndexError: Target 7 is out of bounds."
MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
STALL = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n"


def traceback(error, function="<module>", file="tools/fit.py"):
    frame = f'  File "{file}", line 7, in {function}\n    go()'
    return f"Traceback (most recent call last):\n{frame}\n{error}\n"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def from_worker(error):
    name = error.partition(":")[0]
    wrapper = traceback(f"{name}: Caught {name} in DataLoader worker process 0.")
    return wrapper + "Original " + traceback(error, "__getitem__", "data.py")


def steps(count):
    return "loss 0.5\n" * count


def explain(*logs):
    scan = Scan()
    for number, log in enumerate(logs):
        scan.read(read_lines(io.BytesIO(log.encode()), f"log{number}"))
    return diagnose(scan)


LAUNCHER = traceback("errors.ChildFailedError: ", file="/env/bin/torchrun")
SCRIPTED = "RuntimeError: The following operation failed in the TorchScript interpreter."
SPAWNED = traceback("Exception: ") + "-- Process 1 terminated with the following error:\n"
CRASHES = {
    "in a worker": (from_worker("FileNotFoundError: 'a.jpg'"), "image-missing"),
    "in TorchScript": (traceback(SCRIPTED) + traceback(LABEL, "step"), "label-out-of-range"),
    "in a spawned process": (SPAWNED + traceback(LABEL, "_wrap"), "label-out-of-range"),
    "after one at start": (
        traceback("KeyError: 1") + steps(1) + traceback(MEMORY),
        "out-of-memory",
    ),
    "after a mention": ("CUDA out of memory\n" + traceback(LABEL), "label-out-of-range"),
    "after a stall": (STALL + traceback(LABEL), "label-out-of-range"),
    "before flushed losses": (traceback(LABEL) + steps(30) + LAUNCHER, "label-out-of-range"),
    "after a logging error": (
        "--- Logging error ---\n" + traceback("UnicodeError: x", "emit") + traceback(MEMORY),
        "out-of-memory",
    ),
    "a stall among secondary errors": (
        traceback("RuntimeError: NCCL communicator was aborted") + STALL + LAUNCHER,
        "rank-divergence",
    ),
    "the launcher's signal": (
        LAUNCHER + "traceback : Signal 9 (SIGKILL) received",
        "out-of-memory",
    ),
    "the shell's signal": (steps(5) + "job.sh: line 4: 81 Killed   python fit.py", "out-of-memory"),
    "Lightning's kill": (
        "Child process with PID 4 terminated with code 1\nKilled",
        "uncaught-exception",
    ),
    "an abort": ("  what():  no such device\nAborted (core dumped)", "uncaught-exception"),
    "an unusual name": (traceback("_queue.Empty"), "uncaught-exception"),
    "a bare name in a logger": (
        prefixed("03:04 E ", traceback("AssertionError")),
        "uncaught-exception",
    ),
    "quoted in prose": (
        "I get RuntimeError: CUDA out of memory with\nloss = 0.5 * a",
        "out-of-memory",
    ),
}
HEALTHY = {
    "advice": "If you see 'device-side assert triggered', check your labels\n" + steps(1),
    "a warning": "UserWarning: Couldn't load custom C++ ops",
    "a summary": "0 errors, no CUDA out of memory, Segmentation fault: none",
    "settings": "retry_on: [MemoryError]\nclasses: Alive, Killed",
    "metrics": "Error: 0.25\nLocalizationError: 0.1",
    "source code": "print('Loss is nan, stopping training')\nraise OSError('Too many open files')",
    "a search for the batch size": traceback(MEMORY, "find_batch") + steps(3),
    "an optional import": traceback("ImportError: no apex") + steps(3),
    "handled on a quiet rank": prefixed("1: ", traceback("KeyError: 1"))
    + prefixed("0: ", steps(9)),
    "a slow rank": "tensors were broadcasted by subset of ranks\n" + steps(20),
    "a finalizer": traceback("OSError: busy", "_run_finalizers"),
    "a tracker's thread": traceback("OSError: x", "_bootstrap_inner", "/site-packages/wandb/a.py"),
    "Ctrl-C": traceback("KeyboardInterrupt") + LAUNCHER,
    "scancel": "slurmstepd: error: *** JOB 4 ON a CANCELLED AT 03:04 ***\nKilled",
}


@pytest.mark.parametrize(("log", "rule"), CRASHES.values(), ids=CRASHES)
def test_the_real_crash_is_reported_first(log, rule):
    first = explain(log)[0]
    assert (first.rule, first.severity) == (rule, "error")


@pytest.mark.parametrize("log", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_log_has_no_error_or_warning(log):
    assert [finding for finding in explain(log) if finding.severity != "note"] == []


def test_one_step_of_many_ranks_is_not_survival():
    last_step = "".join(f"{rank}: loss 0.5\n" for rank in range(32))
    assert explain(steps(1) + traceback(LABEL) + last_step)[0].severity == "error"


def test_the_losses_of_another_log_are_not_survival():
    assert explain(traceback(LABEL), steps(30))[0].severity == "error"


def test_a_notebook_is_read_by_its_arrow():
    first = explain(
        "AssertionError        Traceback (most recent call last)\n"
        "<ipython-input-3-5e1f> in <module>\n----> 1 fit()\n\n"
        "/content/ops.py in overlap(boxes1, boxes2)\n"
        "---> 11     assert (boxes1[:, 2:] >= boxes1[:, :2]).all()\n"
        "     12     assert (boxes2[:, 2:] >= boxes2[:, :2]).all()\n\n"
        "AssertionError: \n"
    )[0]
    assert (first.rule, str(first.location)) == (
        "non-finite-value",
        "/content/ops.py:11, in overlap",
    )
    assert "boxes1" in first.notes[0]
    assert "with detsan.sanitize()" in first.help


def test_a_rich_traceback():
    first = explain(
        "╭── Traceback (most recent call last) ──╮\n"
        "│ /work/fit.py:8 in step      │\n│   7 │   # MemoryError: no │\n│ ❱ 8 │   go() │\n"
        f"╰──╯\n{LABEL}"
    )[0]
    assert (first.rule, str(first.location)) == ("label-out-of-range", "/work/fit.py:8, in step")


def test_faulthandlers_frames_come_after_the_error():
    first = explain(
        "Fatal Python error: Segmentation fault\nCurrent thread 0x1 (most recent call first):\n"
        '  File "heads.py", line 4 in maskrcnn_loss\n  File "fit.py", line 9 in <module>\n'
    )[0]
    assert (first.rule, first.location.line) == ("target-count-mismatch", 4)


def test_a_workers_error_names_its_own_line_and_the_script():
    first = explain(from_worker("OSError: image file is truncated"))[0]
    assert first.location.file == "data.py"
    assert "`detsan run tools/fit.py`" in first.help


@pytest.mark.parametrize(
    "log",
    [
        "Loss.cu:1: Assertion `t >= 0 && t < n_classes` failed.",
        traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
        traceback("mxnet.base.MXNetError: check failed", "asnumpy"),
    ],
)
def test_an_asynchronous_error_says_so(log):
    first = explain(log)[0]
    assert first.evidence["asynchronous"]
    assert "asynchronous" in first.notes[-1]


@pytest.mark.parametrize(
    "piece", ["a", "1", " ", "a.", "Error: ", 'File "', ", line 1 ", "[rank1]:", "loss_", "nan "]
)
def test_a_long_line_is_fast(piece):
    start = time.process_time()
    explain(traceback("loss nan " + piece * (100_000 // len(piece))))
    assert time.process_time() - start < 5


@pytest.mark.parametrize("native", ["../src/operator/take.cc", "../src/operator/./take-inl.h"])
def test_mxnets_native_frames_are_not_the_users(native):
    message = "MXNetError: Check failed: is_valid: take operator contains indices out of bound"
    wrapper = "mxnet.base.MXNetError: Traceback (most recent call last):"
    (finding,) = explain(traceback(f'{wrapper}\n  File "{native}", line 3\n{message}'))
    assert (finding.rule, finding.location.file) == ("index-out-of-bounds", "tools/fit.py")


@pytest.mark.parametrize(("index", "rule"), [(299, "model-config"), (130, "index-out-of-bounds")])
def test_the_gluon_mask_head_bug_is_recognized_from_the_numbers_alone(index, rule):
    native = 'IndexError: Traceback (most recent call last):\n  File "indexing_op.cc", line 4\n'
    message = f"IndexError: index {index} is out of bounds for axis 1 with size 100"
    assert explain(traceback(native + message, "asnumpy"))[0].rule == rule
