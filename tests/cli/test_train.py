import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from detsan.api.demo import catch_bug
from detsan.api.demo.cells import write_cells
from detsan.findings import Report

TRAIN = "train cells --model mask-rcnn --backbone resnet10t --epochs 1 --out run"


@pytest.fixture
def detsan(tmp_path):
    """Runs the command offline, in a folder that holds a few cells."""
    write_cells(tmp_path / "cells", train=3, val=1)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}

    def command(words):
        return subprocess.run(
            [sys.executable, "-m", "detsan", *words.split()],
            cwd=tmp_path,
            env=offline,
            capture_output=True,
            text=True,
        )

    return command


@pytest.mark.slow
def test_training_names_a_fault_and_goes_on_and_prediction_follows(detsan, tmp_path):
    (tmp_path / "cells/train/images/0001.png").write_bytes(b"")
    trained = detsan(f"{TRAIN} --backbone-weights none --report run/report.json")
    assert (trained.returncode, trained.stdout) == (0, ""), trained.stderr
    fault, *statuses = trained.stderr.splitlines()
    assert "error[image-unreadable]" in fault
    assert "0001.png" in fault
    assert all(line.startswith(("detsan: ", "    ")) for line in statuses), trained.stderr
    assert Report.read(tmp_path / "run/report.json").summary["images_left_out"] == 1

    predicted = detsan("predict run cells/val/images --out found")
    assert predicted.returncode == 0, predicted.stderr
    document = json.loads((tmp_path / "found/predictions.json").read_text())
    assert [image["file_name"] for image in document["images"]] == ["0000.png"]
    assert Image.open(tmp_path / "found/pictures/0000.jpg").size == (512, 512)


@pytest.mark.slow
def test_strict_exits_1_and_still_writes_the_report(detsan, tmp_path):
    (tmp_path / "cells/train/images/0001.png").write_bytes(b"")
    result = detsan(f"{TRAIN} --strict --report report.json")
    assert result.returncode == 1, result.stderr
    assert Report.read(tmp_path / "report.json").errors[0].rule == "image-unreadable"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (TRAIN, "If offline, pass --backbone-weights"),
        (TRAIN.replace("cells", "absent"), "no file or folder absent"),
        (TRAIN.replace("cells", "cells/val/images"), "is not a dataset"),
        ("predict run cells --out found --min-score 50", "from 0 to 1"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(detsan, tmp_path, words, message):
    result = detsan(words)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_demos_silent_bug_is_caught_as_the_readme_shows(tmp_path, capfd):
    write_cells(tmp_path / "cells")
    (finding,) = catch_bug(tmp_path, "score_cells.py").findings
    assert finding.evidence["ap50"] < 0.05 < 0.9 < finding.evidence["ap50_after"]
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    shown = re.search(r"run score_cells.py\n(.*?)```", readme, re.DOTALL)[1]
    shown, printed = (re.sub(r"\d\.\d\d", "AP", text) for text in (shown, capfd.readouterr().err))
    assert set(shown.splitlines()) <= set(printed.splitlines())


@pytest.mark.slow
def test_the_demos_wrong_decoder_is_caught_as_the_manual_shows(tmp_path, capfd):
    write_cells(tmp_path / "cells")
    catch_bug(tmp_path, "decode_cells.py", "--rehearse")
    page = (Path(__file__).parents[2] / "docs/proofs.md").read_text()
    shown = re.search(r"--rehearse decode_cells.py\n(.*?)```", page, re.DOTALL)[1]
    assert set(shown.splitlines()) <= set(capfd.readouterr().err.splitlines())


@pytest.mark.slow
def test_the_demos_script_is_caught_at_its_own_line(tmp_path):
    write_cells(tmp_path / "cells", train=2, val=0)
    (finding,) = catch_bug(tmp_path, "train_cells.py").errors
    script = (tmp_path / "train_cells.py").read_text().splitlines()
    assert finding.rule == "target-count-mismatch"
    assert "self.model(images, targets)" in script[finding.location.line - 1]
    assert finding.samples[0].file.endswith("0000.png")
