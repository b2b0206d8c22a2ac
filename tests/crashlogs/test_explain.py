"""Real crashes, and the ways in which their logs reach us."""

import gzip
import html
import json
import subprocess
import sys
import tracemalloc
from itertools import chain, zip_longest

import pytest
from scripts import BIN

import detsan

SCRIPT = """\
import torch

def step():
    torch.nn.functional.cross_entropy(torch.zeros(1, 3), torch.tensor([7]))

step()
"""
UNKNOWN = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 3\n'


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    script = tmp_path_factory.mktemp("crash") / "fit.py"
    script.write_text(SCRIPT)
    return subprocess.run([sys.executable, script], capture_output=True, text=True).stderr


@pytest.fixture
def explain(tmp_path):
    def findings(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return detsan.explain(tmp_path / "log").findings

    return findings


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


WRAPPINGS = {
    "plain": lambda log: log,
    "byte order mark": lambda log: log.encode("utf-8-sig"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-le"),
    "latin-1": lambda log: ("donn\xe9es\n" + log).encode("latin-1"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "slurm and torchrun": lambda log: prefixed(" 2: [rank9]: ", log),
    "mpirun": lambda log: prefixed("[1,3]<stderr>:", log),
    "ray": lambda log: prefixed("\x1b[36m(Worker pid=81, ip=10.0.0.1)\x1b[0m ", log),
    "logger": lambda log: prefixed("2031-01-02 03:04:05,678 ERROR ", log),
    "bar": lambda log: "\r 10%|#  | 1/10\r 20%|## | 2/10" + log,
    "forum": lambda log: prefixed("> ", log.replace('File "', "File \u201c").partition("\n")[2]),
    "web page": lambda log: log.replace(" ", "\N{NO-BREAK SPACE}"),
    "horovod with dates": lambda log: prefixed("Thu Jan  2 03:04:05 2031[1]<stderr>:", log),
    "kaggle": lambda log: prefixed("81.5s\t204\t", log),
    "docker's own file": lambda log: "\n".join(json.dumps({"log": x}) for x in log.splitlines()),
    "escaped for a web page": html.escape,
    "one line": lambda log: "It fails so: " + " ".join(log.split()) + " Why?",
    "a narrow console": lambda log: log.replace("is out of", "is out \nof"),
    "broken within a word": lambda log: log.replace("is out of", "is o\nut of"),
    "saved notebook": lambda log: json.dumps({"traceback": [log, "end"]}, indent=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_wrapped_log_reads_as_a_plain_one(explain, crash, wrap):
    (finding,) = explain(wrap(crash))
    assert (finding.rule, finding.certainty) == ("label-out-of-range", "likely")
    assert (finding.location.line, finding.location.function) == (4, "step")
    assert "`detsan run fit.py`" in finding.help


def test_a_secondary_error_that_comes_first_is_skipped(explain, crash):
    secondary = UNKNOWN.replace("KeyError: 3", "RuntimeError: Connection closed by peer")
    ranks = (prefixed(f"[rank{n}]: ", log).splitlines() for n, log in enumerate([secondary, crash]))
    (finding,) = explain("\n".join(chain(*zip_longest(*ranks, fillvalue=""))))
    assert (finding.rule, finding.rank, finding.location.line) == ("label-out-of-range", 1, 4)
    assert "not in this log" in explain(secondary)[0].message


def test_an_unknown_failure_is_not_replaced_by_a_later_known_one(explain, crash):
    (finding,) = explain(UNKNOWN + crash)
    assert (finding.rule, finding.message) == ("uncaught-exception", "unknown failure: KeyError: 3")


def test_a_known_link_of_a_chain_is_preferred(explain, crash):
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert explain(UNKNOWN + link + crash)[0].rule == "label-out-of-range"


def test_a_failure_that_training_survived_is_not_the_crash(explain, crash):
    survived = UNKNOWN + "loss 0.5\n" * 20
    assert [finding.rule for finding in explain(survived + crash)] == ["label-out-of-range"]
    assert [finding.severity for finding in explain(survived)] == ["note"]
    assert [finding.severity for finding in explain(crash + "loss 0.5\n" * 20)] == ["warning"]


def test_shutdown_noise_is_no_failure(explain):
    assert explain("Exception ignored in: <function close>\n" + UNKNOWN) == []


def test_a_printed_stack_hides_nothing_after_it(explain):
    log = '  File "a.py", line 1, in <module>\n' + "step\n" * 40 + "Loss is nan, stopping training"
    assert explain(log)[0].rule == "non-finite-value"


def test_a_kernel_assert_gets_the_later_traceback(explain):
    late = UNKNOWN.replace("KeyError: 3", "RuntimeError: CUDA error: device-side assert triggered")
    finding = explain("Loss.cu:1: Assertion `t >= 0 && t < n_classes` failed.\n" + late)[0]
    assert finding.evidence["asynchronous"]
    assert finding.evidence["lines"][0]["number"] == 1
    assert finding.location.file == "a.py"


def test_memory_does_not_grow_with_the_log(tmp_path, crash):
    def peak(repeats):
        with (tmp_path / "log").open("w") as log:
            log.write(crash)
            for n in range(repeats):
                log.write(f"{n}: {UNKNOWN}ValueError: {str(n).translate(letters)}\n")
            log.write("x" * 500 * repeats)
        tracemalloc.start()
        assert detsan.explain(tmp_path / "log").findings[0].rule == "label-out-of-range"
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    letters = str.maketrans("0123456789", "abcdefghij")
    assert peak(6_000) < 1.3 * peak(1_500)


def command(*words, **options):
    return subprocess.run(
        [BIN / "detsan", "explain", *words], capture_output=True, text=True, **options
    )


def test_the_command(tmp_path, crash):
    piped = command("--report", tmp_path / "report.json", input=crash)
    assert piped.returncode == 1
    assert "Target 7 is out of bounds" in piped.stdout
    assert detsan.Report.read(tmp_path / "report.json").findings[0].rule == "label-out-of-range"

    (tmp_path / "healthy").write_text("loss 0.5\n")
    (tmp_path / "crashed").write_text(crash)
    assert command("healthy", cwd=tmp_path).returncode == 0
    assert "crashed:" in command("healthy", "crashed", cwd=tmp_path).stdout


@pytest.mark.parametrize("content", [None, gzip.compress(b"x" * 999)[:20]], ids=["absent", "cut"])
def test_a_log_that_cannot_be_read(tmp_path, content):
    if content:
        (tmp_path / "a.log").write_bytes(content)
    refused = command(tmp_path / "a.log")
    assert refused.returncode == 2
    assert refused.stderr.startswith("error: cannot read")
