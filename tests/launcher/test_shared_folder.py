import os
import time

from detsan.sanitizer.runtime.shared_folder import SharedFolder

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
