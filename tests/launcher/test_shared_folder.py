import os
import time
from pathlib import Path

import pytest
from scripts import ENVIRONMENT, run_script

import detsan
from detsan.sanitizer.runtime.shared_folder import SharedFolder, find_bundle

DAY = 24 * 3600


def earlier_run(home, name, age_s, content="rank-0"):
    (home / name / content).mkdir(parents=True)
    os.utime(home / name, (time.time() - age_s,) * 2)


def test_only_the_newest_runs_are_kept_with_those_that_run_or_were_renamed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = tmp_path / ".detsan"
    ended = [f"0101-1200{n:02}-abcd" for n in range(14)]  # a name has no year, so it cannot sort
    for number, name in enumerate(ended, 1):
        earlier_run(home, name, 60 * number)
    earlier_run(home, "0101-130000-aaaa", 2 * DAY, "live")  # suspended
    earlier_run(home, "0101-130000-bbbb", 30 * DAY, "live")  # killed
    earlier_run(home, "my-crash", 30 * DAY)

    folder = SharedFolder.create()
    (folder.path / "rank-0").mkdir()
    folder.clean_up()
    kept = {folder.path.name, *ended[:9], "0101-130000-aaaa", "my-crash", ".gitignore"}
    assert set(os.listdir(home)) == kept


def test_a_run_without_a_bundle_displaces_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(10):
        earlier_run(tmp_path / ".detsan", f"0101-1200{number:02}-abcd", 60)
    SharedFolder.create().clean_up()
    assert len(list(tmp_path.glob(".detsan/*/rank-0"))) == 10


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, inside a repository."""
    (tmp_path / "repo/.git").mkdir(parents=True)
    (folder := tmp_path / "repo/tools").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.mark.parametrize(
    ("command", "variable", "value", "home"),
    [
        ("python", "SLURM_JOB_NUM_NODES", "1", "cache/detsan-runs"),
        ("python", "SLURM_JOB_NUM_NODES", "4", ".detsan"),
        ("/usr/bin/srun", "SLURM_JOB_NUM_NODES", "1", ".detsan"),
        ("srun", "DETSAN_SHARED_DIR", "..", "repo/.detsan"),
    ],
)
def test_nodes_share_a_folder_next_to_the_project(
    project, tmp_path, monkeypatch, command, variable, value, home
):
    monkeypatch.setenv(variable, value)
    folder = SharedFolder.create([command])
    assert folder.path.parent.resolve() == tmp_path / home
    folder.clean_up()
    assert not (tmp_path / home).exists()
    assert os.listdir() == []


def test_a_cache_inside_the_working_folder_is_not_used(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    folder = SharedFolder.create()
    assert os.listdir() == []
    folder.clean_up()
    assert not folder.path.parent.exists()


def test_a_chosen_folder_must_exist(project, monkeypatch):
    monkeypatch.setenv("DETSAN_SHARED_DIR", "typo")
    with pytest.raises(detsan.DetsanError, match="must be a writable folder"):
        SharedFolder.create()


def test_a_bundle_is_found_before_its_run_ends(project):
    folder = SharedFolder.create()
    (folder.path / "rank-0/step-2").mkdir(parents=True)
    promised = Path(".detsan", folder.path.name, "rank-0/step-2")
    assert find_bundle(promised) == folder.path / "rank-0/step-2"
    folder.clean_up()
    assert find_bundle(promised) == promised
    assert promised.is_dir()


@pytest.mark.slow
def test_the_script_sees_nothing_of_ours_even_after_an_error(project):
    (project / "train.py").write_text("""
import os, torch
for index in torch.utils.data.DataLoader([7]):
    torch.zeros(3)[index]
assert os.listdir() == ["train.py"]
""")
    report = detsan.run(["train.py"], on_error="report")
    assert report.summary["exit_status"] == 0
    assert Path(saved := report.errors[0].saved).parts[0] == ".detsan"
    assert (project / saved / "bundle.json").is_file()

    before = sorted(project.rglob("*"))
    (project / "train.py").write_text("import os; assert len(os.listdir('.detsan')) == 2")
    assert detsan.run(["train.py"]).summary["exit_status"] == 0
    assert sorted(project.rglob("*")) == before


def test_a_node_that_cannot_reach_the_folder_says_so(project):
    node = ["--", "env", "DETSAN_HOST=login", "DETSAN_RUN=gone", "python", "train.py"]
    outcome = run_script(project, "print('ran')", command=node, env=ENVIRONMENT)
    assert outcome.out == "ran\n"
    assert "is not watched" in outcome.err
    assert "Set DETSAN_SHARED_DIR" in outcome.err


def test_bundles_survive_when_the_shared_folder_is_their_destination(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "link")
    monkeypatch.setenv("DETSAN_SHARED_DIR", str(tmp_path / "link"))
    folder = SharedFolder.create()
    (folder.path / "rank-0").mkdir()
    folder.clean_up()
    assert len(list(tmp_path.glob("real/.detsan/*/rank-0"))) == 1


def test_a_killed_runs_bundles_are_found_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    folder = SharedFolder.create()
    (folder.path / "rank-0").mkdir()
    assert find_bundle(folder.destination / "rank-0") == folder.path / "rank-0"
