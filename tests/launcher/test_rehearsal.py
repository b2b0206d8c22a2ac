import os

from scripts import is_blamed, only, run_script


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.name != "report.json")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def test_the_script_sees_its_changes_and_the_disk_does_not(tmp_path):
    (tmp_path / "run" / "old").mkdir(parents=True)
    for name in ("best.pt", "last.pt", "log.txt", "old/a"):
        (tmp_path / "run" / name).write_text("real")
    os.symlink("run", tmp_path / "latest")
    source = """
        import glob, os, shutil, subprocess, sys, tempfile
        from pathlib import Path

        Path("latest/best.pt").write_text("new")
        with open("run/log.txt", "a") as log:
            log.write(" and more")
        assert log.name == "run/log.txt"
        os.remove("run/last.pt")
        shutil.copytree("run/old", "run/copy")
        shutil.rmtree("run/old")
        os.makedirs("fresh/deep")
        handle, partial = tempfile.mkstemp(dir="fresh/deep")
        os.write(handle, b"whole")
        os.replace(partial, "fresh/deep/model.pt")
        os.rename("run/copy", "run/moved")
        os.symlink("best.pt", "run/link")
        with tempfile.NamedTemporaryFile() as native:
            subprocess.run(["touch", "-c", native.name], check=True)
            shutil.copy(native.name, "run/empty")

        print(sorted(glob.glob("[rf]*/**", recursive=True)))
        print([Path(p).read_text() for p in ("run/link", "run/log.txt", "fresh/deep/model.pt")])
        print(os.path.exists("run/last.pt"), Path("run/moved/a").stat().st_size, flush=True)
        subprocess.run([sys.executable, "-c", "print(open('run/best.pt').read())"])
        try:
            open("nowhere/model.pt", "w")
        except FileNotFoundError as error:
            print(error)
    """
    (tmp_path / "train.py").touch()
    before = files_in(tmp_path)
    rehearsed = run_script(tmp_path, source, "--rehearse")
    assert files_in(tmp_path) | {"train.py": b""} == before
    real = run_script(tmp_path, source)
    assert (rehearsed.status, real.status) == (0, 0), rehearsed.err
    assert rehearsed.out == real.out


def test_lightning_reaches_validation_and_saving_and_leaves_no_checkpoint(tmp_path):
    source = """
        import lightning, torch

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                return self.layer(batch).sum()

            def validation_step(self, batch, number):
                print("validated", self.current_epoch, number)

            def on_train_epoch_start(self):
                if self.current_epoch:
                    path = self.trainer.checkpoint_callback.best_model_path
                    print("saved", torch.load(path)["epoch"])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        def loader():
            return torch.utils.data.DataLoader(torch.ones(10**6, 1))

        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=1000, num_sanity_val_steps=0, **quiet)
        trainer.fit(Module(), loader(), loader())
    """
    outcome = run_script(tmp_path, source, "--rehearse")
    assert (outcome.status, outcome.report.findings) == (0, []), outcome.err
    epoch = "validated {0} 0\nvalidated {0} 1\nvalidated {0} 2\nsaved {0}\n"
    assert outcome.out == epoch.format(0) + epoch.format(1)
    assert list(files_in(tmp_path)) == ["train.py"]
    assert "rehearsal" in outcome.err


def test_a_fault_after_a_long_epoch_is_found_and_the_checkpoint_is_unharmed(tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(1, 1)
        for batch in torch.utils.data.DataLoader(torch.ones(10**7, 1)):
            model(batch).sum().backward()
        torch.save(model.state_dict(), "model.pt")
        torch.load("model.pt", mmap=True)["bias"][torch.tensor([1])]  # blame
    """
    (tmp_path / "model.pt").write_text("a week of training")
    outcome = run_script(tmp_path, source, "--rehearse")
    assert is_blamed(only(outcome.report.findings, "index-out-of-bounds"), tmp_path)
    assert (tmp_path / "model.pt").read_text() == "a week of training"


def test_a_loop_that_counts_iterations_ends_with_its_short_loader(tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(1, 1)
        batches = iter(torch.utils.data.DataLoader(torch.ones(10**7, 1)))
        for _ in range(10**7):
            model(next(batches)).sum().backward()
    """
    outcome = run_script(tmp_path, source, "--rehearse")
    assert (outcome.status, outcome.report.findings, outcome.report.summary["steps"]) == (0, [], 3)
    assert "reached no validation" in outcome.err


def test_no_write_reaches_a_real_file_through_a_link(tmp_path):
    for name in ("one", "two", "untouched"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.pt").write_text(name)
    os.symlink("one", tmp_path / "latest")
    os.symlink("one/model.pt", tmp_path / "first.pt")
    source = """
        import os
        from pathlib import Path

        os.symlink("two", "next")
        os.replace("next", "latest")
        print(Path("latest/model.pt").read_text(), os.readlink("latest"))
        Path("latest/model.pt").write_text("new two")
        os.mkdir("latest/logs")
        os.symlink("first.pt", "best.pt")
        Path("best.pt").write_text("new one")
        print([Path(p).read_text() for p in ("one/model.pt", "two/model.pt", "first.pt")])
        os.remove("best.pt")
        print([entry.path for entry in os.scandir("untouched")])
        print(sorted(os.listdir("latest")), os.path.exists("best.pt"), os.path.exists("first.pt"))
    """
    (tmp_path / "train.py").touch()
    before = files_in(tmp_path)
    rehearsed = run_script(tmp_path, source, "--rehearse")
    assert files_in(tmp_path) | {"train.py": b""} == before
    assert rehearsed.out == run_script(tmp_path, source).out, rehearsed.err
