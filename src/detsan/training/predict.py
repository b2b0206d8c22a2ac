"""Running a trained detector over image files."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from pycocotools import mask as rle

from detsan.datasets import Channels, find_layout
from detsan.datasets.folders import Listing
from detsan.datasets.pixels import Pixels, UnreadableImageError
from detsan.drawing import draw_objects
from detsan.errors import DetsanError
from detsan.files import replacing, write_atomically
from detsan.findings import counted
from detsan.findings.terminal import Terminal
from detsan.training.data.transforms import to_input
from detsan.training.evaluation.records import Record, numbered, to_records
from detsan.training.progress import progress_bar
from detsan.training.storage.checkpoints import load_detector
from detsan.training.system.devices import choose_device

FORMAT = 1
_DEFAULT_DRAWN_SCORE = 0.5
_PICTURE_MIN_SIDE = 512


class Predictor:
    """Runs a checkpoint on images, with the same preprocessing as validation."""

    def __init__(self, checkpoint: Path, channels: Channels | None = None) -> None:
        self._device = choose_device()
        detector, settings = load_detector(checkpoint)
        self._detector = detector.to(self._device)
        self._image_size = settings.image_size
        self.conversion = settings.pixels.with_channels(channels)
        self.categories = settings.categories

    @torch.inference_mode()
    def records(self, pixels: Pixels, image_id: int) -> list[Record]:
        """Detect objects in an (H, W, 3) image. Records are best first, in its original pixels."""
        size_hw = (pixels.shape[0], pixels.shape[1])
        image = to_input(pixels, self._image_size).to(self._device)
        (detections,) = self._detector.detect([image])
        ids = [category.id for category in self.categories]
        return to_records(detections.resized(image.shape[1:], size_hw), image_id, size_hw, ids)


class _Output:
    """Writes predictions.json and one picture per image, replacing those of an earlier call."""

    def __init__(self, out: Path, predictor: Predictor) -> None:
        self.file, self.pictures = out / "predictions.json", out / "pictures"
        if self.pictures.exists() and not self.file.exists():
            raise DetsanError(f"{self.pictures} would be overwritten: choose another folder")
        self._names = {category.id: category.name for category in predictor.categories}
        self.images: list[Record] = []
        self.records: list[Record] = []
        self.unreadable: list[str] = []

    def draw(self, name: str, pixels: Pixels, records: list[Record]) -> None:
        picture = draw_objects(
            pixels,
            [(x, y, x + w, y + h) for x, y, w, h in (record["bbox"] for record in records)],
            [self._names[record["category_id"]] for record in records],
            (rle.decode(record["segmentation"]) for record in records if "segmentation" in record),
            scores=[record["score"] for record in records],
            min_side=_PICTURE_MIN_SIDE,
        )
        with replacing(self.pictures / name) as partial:
            picture.save(partial, "JPEG", quality=92, subsampling=0)

    def write(self) -> dict[str, Any]:
        document = {
            "info": {"format": FORMAT, "unreadable": self.unreadable},
            "images": self.images,
            "categories": [{"id": id_, "name": name} for id_, name in self._names.items()],
            "annotations": numbered(self.records),
        }
        write_atomically(self.file, json.dumps(document) + "\n")
        return document


def predict_files(
    checkpoint: Path,
    root: Path,
    files: Sequence[Path],
    out: Path,
    min_score: float | None,
    channels: Channels | None,
) -> dict[str, Any]:
    """Predict on `files`, and write and return a COCO document with names relative to `root`."""
    predictor, terminal = Predictor(checkpoint, channels), Terminal(sys.stderr)
    output = _Output(out, predictor)
    picture_folder = output.pictures.resolve()
    inputs = (file for file in files if not file.resolve().is_relative_to(picture_folder))
    names = _without_masks(root, [file.relative_to(root).as_posix() for file in inputs], terminal)
    kept_score, drawn_score = (
        (0.0, _DEFAULT_DRAWN_SCORE) if min_score is None else (min_score, min_score)
    )
    try:
        with progress_bar() as bar:
            for name, picture in bar.track(_picture_names(names).items(), description="predicting"):
                try:
                    pixels = predictor.conversion.read(root / name)
                except UnreadableImageError as error:
                    Terminal(sys.stderr).status(f"skipped: {error}")  # the bar has replaced stderr
                    output.unreadable.append(name)
                    continue
                for part in predictor.conversion.unread(root / name):
                    Terminal(sys.stderr).status(f"{name}: {part}")
                image_id, (height, width) = len(output.images) + 1, pixels.shape[:2]
                output.images.append(
                    {"id": image_id, "file_name": name, "height": height, "width": width}
                )
                records = predictor.records(pixels, image_id)
                output.records += _filter_by_score(records, kept_score)
                output.draw(picture, pixels, _filter_by_score(records, drawn_score))
        if not output.images:
            raise DetsanError(f"there is no image to predict on in {root}")
        document = output.write()
    except OSError as error:
        raise DetsanError(f"cannot write to {out}: {error.strerror}") from error
    drawn = counted(len(_filter_by_score(output.records, drawn_score)), "object")
    terminal.status(
        f"{drawn} with a score of {drawn_score:g} or more in {counted(len(output.images), 'image')}"
    )
    terminal.status(f"wrote {output.file}, and the pictures in {output.pictures}")
    return document


def _filter_by_score(records: Iterable[Record], min_score: float) -> list[Record]:
    return [record for record in records if record["score"] >= min_score]


def _without_masks(root: Path, names: list[str], terminal: Terminal) -> list[str]:
    """Remove mask files from `names`, since `root` may be a dataset's folder."""
    try:
        layout = find_layout(Listing(root, names))
    except DetsanError:
        return names
    masks = set(layout.id_maps.values()).union(*layout.object_files.values())
    if masks:
        terminal.status(f"skipped {counted(len(masks), 'mask file')}, such as {min(masks)}")
    return [name for name in names if name not in masks]


def _picture_names(names: list[str]) -> dict[str, str]:
    """Name each output picture: a.png gives a.jpg, or a.png.jpg if another image has its stem."""
    stems = {name: name.rpartition(".")[0] or name for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())
    return {
        name: f"{stem if uses[stem.casefold()] == 1 else name}.jpg" for name, stem in stems.items()
    }
