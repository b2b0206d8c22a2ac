"""`detsan run` as a wrapper: the command must behave as without it. No script imports torch."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from scripts import BIN, ENVIRONMENT, run_command, run_script, write_script

import detsan

SHOW = """
    import json, sys
    print(json.dumps([sys.argv, __name__, sys.path, sys.stdin.read(), "torch" in sys.modules]))
"""


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"], ["--", "python", "train.py"]])
def test_the_script_sees_what_it_would_without_us(tmp_path, start):
    arguments = ["--report", "a b", "--help", "--", "$HOME"]
    ours = run_script(tmp_path, SHOW, command=[*start, *arguments], input="typed")
    plain = subprocess.run(
        [BIN / "python", *start[-2 if "-m" in start else -1 :], *arguments],
        cwd=tmp_path,
        env=ENVIRONMENT,
        input="typed",
        capture_output=True,
        text=True,
    )
    assert (ours.status, json.loads(ours.out)) == (0, json.loads(plain.stdout))
    assert ours.err.splitlines()[-1].startswith("detsan: watched 1 process")
    assert "no process imported torch" in ours.err
    assert not (tmp_path / ".detsan").exists()


def test_it_reaches_the_processes_that_a_shell_starts(tmp_path):
    script = "python -c pass; python -c 'import os; os.system(\"python -c pass\")'"
    assert run_command(tmp_path, "--", "sh", "-c", script).report.summary["processes"] == 3


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('mine')")
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}
    assert run_script(tmp_path, "", env=environment).out == "mine\nmine\n"


@pytest.mark.parametrize("command", [["true"], ["python", "-I", "-c", "pass"]])
def test_watching_no_process_is_a_failure(tmp_path, command):
    outcome = run_command(tmp_path, "--", *command)
    assert outcome.status == 2
    assert "watched no process" in outcome.err


@pytest.mark.parametrize(
    ("source", "status"),
    [("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_the_scripts_own_status_wins(tmp_path, source, status):
    outcome = run_script(tmp_path, source)
    assert outcome.status == outcome.report.summary["exit_status"] == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "no such script or command: missing.py"),
        ([], "nothing to run"),
        (["--ignore", "box-unit", "true"], "Did you mean box-units?"),
    ],
)
def test_misuse(tmp_path, words, message):
    outcome = run_command(tmp_path, *words)
    assert outcome.status == 2
    assert message in outcome.err
    assert len(outcome.err.splitlines()) == 1


COUNT_SIGNALS = """
    import signal, sys, time
    received = []
    signal.signal(int(sys.argv[1]), lambda *_: received.append(None))
    print("ready", flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(1)
    sys.exit(10 + len(received))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_arrives_exactly_once(tmp_path, send, number):
    write_script(tmp_path, COUNT_SIGNALS)
    command = [BIN / "detsan", "run", "train.py", str(int(number))]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        job.stdout.readline()
        send(job.pid, number)
    assert job.returncode == 11


def test_the_script_keeps_the_terminal(tmp_path):
    ours, theirs = pty.openpty()
    source = "import os, sys; sys.exit(10 + sum(map(os.isatty, range(3))))"
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "capture_output": False}
    assert run_script(tmp_path, source, **streams).status == 13
    os.close(ours)
    os.close(theirs)


def test_the_python_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = detsan.run([sys.executable, "-c", "raise SystemExit(3)"], report="out/report.json")
    assert report.summary["exit_status"] == 3
    assert detsan.Report.read("out/report.json") == report
