import json
import subprocess
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from PIL import Image
from scripts import BIN, watch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import detsan
from detsan.sanitizer.bundles import saving

KEPT = Path(__file__).parent / "bundle-format-1"


def merged_masks():
    def merge(image, target):
        target["masks"] = target["masks"].amax(0, keepdim=True)

    kit.fit(kit.mask_rcnn(), kit.loader(kit.Spoiled(merge)))


def center_on_edge():
    model = yolo_kit.Detector(lambda output, rows: yolo_kit.at_objects(output, rows).mean())
    yolo_kit.fit(model, yolo_kit.loader(yolo_kit.Spoiled(1, 1.0)))


def log_of_zero():
    def loss(output, rows):
        return F.mse_loss(yolo_kit.at_objects(output, rows)[:, 3], rows[:, 4].log())

    yolo_kit.fit(yolo_kit.Detector(loss), yolo_kit.loader(yolo_kit.Spoiled(3, 0.0)))


def root_of_zero():
    model = yolo_kit.Detector(
        lambda output, rows: (output.mean() * rows[:, 4]).square().sqrt().sum()
    )
    yolo_kit.fit(model, yolo_kit.loader(yolo_kit.Spoiled(3, 0.0)))


def bundle_of(fault):
    *_, finding = watch(fault, bundles=True)
    return Path(finding.saved)


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("fault", [merged_masks, center_on_edge, log_of_zero, root_of_zero])
def test_an_error_is_reproduced_from_its_bundle(fault):
    *_, finding = watch(fault, bundles=True)
    replay = detsan.replay(finding.saved)
    assert replay.reproduced
    assert (replay.finding.message, replay.finding.samples) == (finding.message, finding.samples)
    assert replay.versions["torch"] == torch.__version__
    assert len(replay.batch) == 2
    assert max(Image.open(replay.picture).size) >= 512


def test_the_batch_comes_back_as_it_was_served():
    replay = detsan.replay(bundle_of(merged_masks))
    position = replay.finding.samples[0].position
    assert torch.equal(replay.batch[0][position], kit.Blocks()[5][0])
    assert replay.batch[1][position]["masks"].shape == (1, kit.HEIGHT, kit.WIDTH)


@pytest.mark.slow
def test_the_command_shows_the_finding():
    done = subprocess.run([BIN / "detsan", "replay", KEPT], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.startswith("error[index-out-of-bounds]")
    assert "reproduced on the CPU: index 7 is out of bounds" in done.stdout


def test_bundles_stay_out_of_git_and_can_be_turned_off(tmp_path):
    assert watch(merged_masks, bundles=False)[0].saved is None
    assert not list(tmp_path.iterdir())
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert bundle_of(merged_masks).is_dir()
    assert not subprocess.check_output(["git", "status", "--porcelain"])


def test_what_passes_the_cap_keeps_only_its_shape(monkeypatch):
    monkeypatch.setattr(saving, "CAP_BYTES", 20_000)
    bundle = bundle_of(center_on_edge)
    assert (bundle / "tensors.npz").stat().st_size < 20_000
    replay = detsan.replay(bundle)
    assert replay.reproduced
    assert replay.batch[0].shape == (4, 3, 64, 64)


def test_a_pickle_is_never_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    bundle = bundle_of(log_of_zero)
    np.savez(bundle / "tensors.npz", np.array([Trap()]))
    with pytest.raises(detsan.DetsanError, match="damaged"):
        detsan.replay(bundle)
    assert not (tmp_path / "sprung").exists()


def edit(bundle, change):
    manifest = json.loads((bundle / "bundle.json").read_text())
    change(manifest)
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    return bundle


def test_only_arithmetic_is_ever_run():
    def swap(manifest):
        manifest["exhibit"]["details"]["operator"] = "aten::from_file"

    replay = detsan.replay(edit(bundle_of(log_of_zero), swap))
    assert not replay.reproduced
    assert "not aten::from_file" in replay.outcome


def test_bad_input_is_named():
    bundle = bundle_of(log_of_zero)
    with pytest.raises(detsan.DetsanError, match=f"did you mean {bundle}"):
        detsan.replay(".detsan")
    with pytest.raises(detsan.DetsanError, match="later detsan"):
        detsan.replay(edit(bundle, lambda manifest: manifest.update(format=2)))


@pytest.mark.parametrize("root", [".", "pets"])
def test_bundles_never_become_a_class(root):
    def train():
        for _, labels in DataLoader(Subset(ImageFolder(root, to_tensor), [0, 1]), 2):
            torch.zeros(1)[labels]

    for name in ("cat", "dog"):
        Path(root, name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(Path(root, name, "a.png"))
    bundle = bundle_of(train)
    assert ImageFolder(root).classes == ["cat", "dog"]
    assert (bundle.parts[0] == ".detsan") == (root == "pets")
    assert detsan.replay(bundle).batch[1].tolist() == [0, 1]
