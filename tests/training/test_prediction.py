import json
import shutil

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detsan


@pytest.mark.parametrize(("name", "kind"), [("box", "bbox"), ("mask", "segm")])
def test_pycocotools_on_the_predictions_agrees_with_the_metrics(blocks, run, tmp_path, name, kind):
    detsan.predict(run.folder, blocks / "val", out=tmp_path)
    ground_truth, detections = (
        COCO(blocks / "val" / "annotations.json"),
        COCO(tmp_path / "predictions.json"),
    )
    assert detections.dataset["images"] == ground_truth.dataset["images"]
    assert detections.dataset["categories"] == ground_truth.dataset["categories"]

    evaluation = COCOeval(ground_truth, detections, kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] > 0
    expected = [run.metrics[f"{name}_ap"], run.metrics[f"{name}_ap50"]]
    assert evaluation.stats[:2] == pytest.approx(expected, abs=1e-6)


def test_min_score_drops_the_weaker_detections_and_a_second_call_replaces(blocks, run, tmp_path):
    def scores(**options):
        returned = detsan.predict(run.folder, blocks / "val" / "val1.png", out=tmp_path, **options)
        assert returned == json.loads((tmp_path / "predictions.json").read_text())
        return [record["score"] for record in returned["annotations"]]

    everything = scores()
    assert scores(min_score=everything[1]) == everything[:2] != everything


def test_a_mixed_folder_gives_one_picture_per_valid_image(blocks, run, tmp_path, capsys):
    photos = tmp_path / "photos"
    for name in ("images/a.png", "images/a.bmp", "images/deep/b.png", "masks/deep/b.png"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(blocks / "val" / "val1.png").save(photos / name)
    (photos / "images" / "broken.jpg").write_text("not an image")

    for _ in range(2):  # the second time, the first one's pictures lie among the images
        document = detsan.predict(run.folder, photos, out=photos / "out")
    pictures = photos / "out" / "pictures" / "images"
    drawn = sorted(path.relative_to(pictures).as_posix() for path in pictures.rglob("*.jpg"))
    assert drawn == ["a.bmp.jpg", "a.png.jpg", "deep/b.jpg"]
    assert len(document["images"]) == 3
    assert document["info"]["unreadable"] == ["images/broken.jpg"]
    assert "skipped 1 mask file" in capsys.readouterr().err


def test_the_users_own_pictures_folder_is_not_written(blocks, run, tmp_path):
    shutil.copytree(blocks / "val", tmp_path / "pictures")
    with pytest.raises(detsan.DetsanError, match="would be overwritten"):
        detsan.predict(run.folder, blocks / "val", out=tmp_path)


def test_an_unvalidated_run_suggests_its_last_checkpoint(blocks, run, tmp_path):
    last = shutil.copy(run.folder / "last.ckpt", tmp_path)
    with pytest.raises(detsan.DetsanError, match=r"pass .*last\.ckpt"):
        detsan.predict(tmp_path, blocks / "val", out=tmp_path)
    assert detsan.predict(last, blocks / "val" / "val1.png", out=tmp_path)["annotations"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent", "no run at"), ("val", "holds no checkpoint"), ("val/val0.png", "not a detsan")],
)
def test_a_path_that_is_not_a_run_is_refused(blocks, tmp_path, path, message):
    with pytest.raises(detsan.DetsanError, match=message):
        detsan.predict(blocks / path, blocks / "val", out=tmp_path)
