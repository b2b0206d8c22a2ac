"""No process of a rehearsal changes a real file, on each kind of machine."""

import ntpath
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import machines
import pytest
from scripts import ENVIRONMENT, run_script, write_script

from detsan.sanitizer.rehearsal import layers, sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def has_user_namespaces():
    command = ["unshare", "--map-root-user", "--mount", "true"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


def on(machine):
    lacks = not sandbox.has_landlock() if machine is machines.container else False
    lacks |= machine in (machines.workstation, machines.cluster) and not has_user_namespaces()
    return pytest.param(machine, marks=pytest.mark.skipif(lacks, reason="this kernel lacks it"))


WITH_MOUNTS = [on(machines.workstation), on(machines.cluster)]
ALL = [machines.as_it_is, on(machines.container), *WITH_MOUNTS]


@pytest.fixture
def work(tmp_path):
    """A project with a name that mount options would have to escape, and its real files."""
    folder = tmp_path / "my project, v1:a"
    (folder / "runs" / "old").mkdir(parents=True)
    for name in ("best.pt", "last.pt", "runs/old/best.pt", "../beside.pt"):
        (folder / name).write_text("three days")
    with closing(sqlite3.connect(folder / "study.db")) as study, study:
        study.execute("create table trials as select 1 as score")
    return folder


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name not in ("report.json", "train.py"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def rehearse(work, source, *options, machine=machines.as_it_is, **variables):
    """Also asserts that the real files are as they were."""
    before = contents(work.parent)
    popen = {"preexec_fn": machine, "env": ENVIRONMENT | variables}
    outcome = run_script(work, source, "--rehearse", *options, **popen)
    assert contents(work.parent) == before
    return outcome


@pytest.mark.parametrize("machine", ALL)
def test_the_shell_and_native_code_change_nothing(work, machine):
    source = """
        import ctypes, os

        ctypes.CDLL(None).truncate(b"last.pt", 0)
        os.system("rm -r runs/old; echo x >> best.pt; mv last.pt best.pt; cp train.py ../beside.pt")
        os.system("ln ../beside.pt $TMPDIR/link; echo x > $TMPDIR/link; touch new.pt")
    """
    outcome = rehearse(work, source, machine=machine)
    assert (outcome.status, outcome.report.summary["changed_files"]) == (0, [])
    assert "kept none of its files" in outcome.err
    assert ("refused write" in outcome.err) == (machine is machines.container)


@pytest.mark.parametrize("machine", WITH_MOUNTS)
def test_with_mounts_the_shell_and_python_see_the_same_changes(work, machine):
    source = """
        import os, subprocess

        open("last.pt", "w").write("new")
        os.rename("runs/old", "runs/older")
        script = "mkdir out; cp last.pt runs/older/best.pt out; chmod 0 best.pt; rm -r runs"
        subprocess.run(script, shell=True, check=True)
        print(open("out/last.pt").read(), open("out/best.pt").read(), os.path.exists("runs"))
    """
    mode = (work / "best.pt").stat().st_mode
    outcome = rehearse(work, source, machine=machine)
    assert outcome.out == "new three days False\n", outcome.err
    assert (work / "best.pt").stat().st_mode == mode
    assert not (work / "out").exists()


@pytest.mark.parametrize(
    ("machine", "options"),
    [(machines.as_it_is, []), (machines.container, []), (machines.old_container, ["--no-sandbox"])],
)
def test_databases_and_raw_files_work_and_are_discarded(work, machine, options):
    source = """
        import io, os, pathlib, sqlite3, sys, h5py

        for name, uri in ("study.db", False), (pathlib.Path("study.db").resolve().as_uri(), True):
            with sqlite3.dbapi2.connect(name, uri=uri) as study:
                study.execute("pragma journal_mode = wal")
                study.execute("insert into trials values (2)")
        reader = sqlite3.connect("file:study.db?mode=ro", uri=True)
        assert reader.execute("select sum(score) from trials").fetchone() == (5,)
        sqlite3.connect(":memory:").execute("create table t (a)")

        for mode in "wa":
            with h5py.File("last.pt", mode) as file:
                file[mode] = [1]
        assert list(h5py.File("last.pt")) == ["a", "w"]

        io.FileIO("best.pt", "w").write(b"three steps")
        assert isinstance(open("best.pt", "rb").raw, io.FileIO)
        assert not isinstance(sys.stdout, io.FileIO)
        assert open("best.pt").read() == "three steps"

        os.makedirs("outputs/today/hub")
        os.chdir("outputs/today")
        for name, code in ("__init__", "from hub.models import size"), ("models", "size = 3"):
            pathlib.Path(f"hub/{name}.py").write_text(code)
        sys.path.insert(0, os.getcwd())
        import hub
        assert hub.size == 3
    """
    pytest.importorskip("h5py")
    outcome = rehearse(work, source, *options, machine=machine, PYTHONDONTWRITEBYTECODE="1")
    assert outcome.status == 0, outcome.err
    assert not (work / "outputs").exists()


@pytest.mark.parametrize("machine", [machines.as_it_is, on(machines.container)])
@pytest.mark.parametrize("variable", ["TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"])
def test_a_project_inside_a_cache_is_protected(work, machine, variable):
    source = "for name in 'best.pt', 'new.pt': open(name, 'w').write('three steps')"
    assert rehearse(work, source, machine=machine, **{variable: str(work.parent)}).status == 0


@pytest.mark.parametrize("machine", [machines.as_it_is, on(machines.container)])
def test_new_downloads_are_kept_and_replace_nothing(tmp_path, machine):
    weights = tmp_path / "cache/torch/hub/checkpoints"
    weights.mkdir(parents=True)
    (weights / "old.pth").write_text("real")
    source = """
        from pathlib import Path

        for name in "old.pth", "new.pth":
            Path("cache/torch/hub/checkpoints", name).write_text("downloaded")
        model = Path("cache/huggingface/hub/models--timm--resnet")
        for folder in "blobs", "snapshots":
            (model / folder).mkdir(parents=True)
        (model / "blobs/1f").write_text("downloaded")
        (model / "snapshots/model.safetensors").symlink_to("../blobs/1f")
    """
    unset = dict.fromkeys(["TORCH_HOME", "HF_HOME", "HF_HUB_CACHE"], "")
    environment = ENVIRONMENT | unset | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    outcome = run_script(tmp_path, source, "--rehearse", env=environment, preexec_fn=machine)
    assert outcome.report.summary["changed_files"] == []
    kept = {path.name: text.decode() for path, text in contents(tmp_path).items()}
    assert kept == {"old.pth": "real"} | dict.fromkeys(
        ["new.pth", "1f", "model.safetensors"], "downloaded"
    )


def test_where_nothing_can_enforce_it_the_script_is_not_started(work):
    outcome = rehearse(work, "print('started')", machine=machines.old_container)
    assert (outcome.status, outcome.out) == (2, "")
    assert "--no-sandbox" in outcome.err


@pytest.mark.parametrize("machine", ALL)
def test_a_project_in_shared_memory_is_protected_or_refused(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (work := Path(folder, "work")).mkdir()
        (work / "best.pt").write_text("three days")
        outcome = rehearse(work, "import os; os.system('rm best.pt')", machine=machine)
    assert outcome.status == 0 or "--no-sandbox" in outcome.err


def test_a_file_in_shared_memory_is_kept_and_processes_still_share_memory(work):
    source = """
        import multiprocessing, os
        from multiprocessing.shared_memory import SharedMemory

        open(os.environ["BEST"], "w").write("three steps")
        block, number = SharedMemory(create=True, size=1), multiprocessing.Value("i")
        if not os.fork():
            number.value = block.buf[0] = 7
            os._exit(0)
        os.wait()
        assert number.value == block.buf[0] == 7
        block.unlink()
    """
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as best:
        assert rehearse(work, source, BEST=best.name).status == 0
        assert not best.read()


@pytest.mark.parametrize("machine", ALL)
def test_the_script_can_open_its_own_log(work, machine):
    source = "open('/dev/stdout', 'a').write('logged')"
    with open(work / "log.txt", "w") as log:
        streams = {"capture_output": False, "stdout": log, "stderr": subprocess.DEVNULL}
        run_script(work, source, "--rehearse", preexec_fn=machine, **streams)
    assert (work / "log.txt").read_text() == "logged"


@pytest.mark.parametrize("machine", ALL)
def test_a_process_that_a_scheduler_starts_confines_itself(work, machine):
    """As with srun, the task gets the command's environment but is not its child."""
    write_script(work, "import os; open('best.pt', 'w'); os.system('rm last.pt'); print('ran')")
    before = contents(work)
    srun = ["sh", "-c", "env -0; printf END; read done"]
    command = [sys.executable, "-m", "detsan", "run", "--rehearse", "--", *srun]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=work, env=ENVIRONMENT, **pipes) as launcher:
        listed = b""
        while not listed.endswith(b"\0END"):
            chunk = launcher.stdout.read1()
            assert chunk
            listed += chunk
        variables = dict(entry.split("=", 1) for entry in listed.decode().split("\0")[:-1])
        task = subprocess.run(
            [sys.executable, "train.py"],
            cwd=work,
            env=variables,
            preexec_fn=machine,
            capture_output=True,
        )
    assert task.stdout == b"ran\n", task.stderr
    assert contents(work) == before


@pytest.mark.parametrize("real", [r"C:\work\best.pt", r"D:\best.pt", r"\\host\share\best.pt"])
def test_on_windows_a_copy_lies_in_the_scratch_folder(monkeypatch, real):
    monkeypatch.setattr(layers, "os", SimpleNamespace(path=ntpath, sep="\\"))
    copy = layers.mirrored(real, r"C:\scratch")
    assert copy.startswith("C:\\scratch\\")
    assert copy != layers.mirrored(r"E:\best.pt", r"C:\scratch")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (  # macOS has no /proc
            "real = os.readlink; os.readlink = lambda p: real(p.replace('/proc/', '/none/'))",
            "with tempfile.TemporaryDirectory(dir=scratch) as t: open(t + '/a', 'w').close()",
        ),
        (  # since Python 3.14, Path.glob has a `scandir` of its own
            "glob._StringGlobber = type('Globber', (), {'scandir': staticmethod(lambda p: 3)})",
            "assert glob._StringGlobber.scandir('.') == 3",
        ),
    ],
)
def test_the_overlay_on_other_platforms(tmp_path, before, after):
    install = """
from detsan.sanitizer.rehearsal.overlay import Overlay
from detsan.sanitizer.runtime.patches import Patches
Overlay(scratch := os.getcwd(), []).install(Patches())
"""
    code = f"import glob, os, tempfile\n{before}{install}{after}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
