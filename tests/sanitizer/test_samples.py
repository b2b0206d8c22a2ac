"""Naming the faulty sample, through every kind of loader and batch."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import kit
import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from PIL import Image
from scripts import indices, is_blamed, only, watch
from torch.utils import data
from torchvision.transforms.functional import to_pil_image, to_tensor


def bad_label(image, target):
    target["labels"][0] = 9


def with_bad_label():
    return kit.Spoiled(bad_label, index=5, length=8)


class Transformed(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def one_ahead(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


def without_the_first(batches):
    return ((images[1:], targets[1:]) for images, targets in batches)


def from_a_thread(batches):
    with ThreadPoolExecutor(1) as pool:
        batches = iter(batches)
        coming = pool.submit(next, batches, None)
        while batch := coming.result():
            coming = pool.submit(next, batches, None)
            yield batch


LOADERS = {
    "workers": lambda: kit.loader(with_bad_label(), num_workers=2),
    "persistent workers": lambda: kit.loader(
        with_bad_label(), num_workers=2, persistent_workers=True
    ),
    "nested subsets": lambda: kit.loader(
        data.Subset(data.Subset(with_bad_label(), [7, 5, 1]), [2, 1])
    ),
    "concatenation": lambda: kit.loader(kit.Blocks(3) + data.Subset(with_bad_label(), [2, 5])),
    "a wrapper around a split": lambda: kit.loader(
        Transformed(data.Subset(with_bad_label(), [0, 5]))
    ),
    "a batch sampler": lambda: data.DataLoader(
        with_bad_label(), batch_sampler=[[1], [7, 5, 2]], collate_fn=kit.collate
    ),
    "no batching": lambda: (([i], [t]) for i, t in data.DataLoader(with_bad_label(), None, True)),
    "a prefetcher": lambda: one_ahead(kit.loader(with_bad_label())),
    "cached batches": lambda: list(kit.loader(with_bad_label(), shuffle=False)),
    "a collate function that sorts": lambda: data.DataLoader(
        with_bad_label(), 4, collate_fn=lambda batch: kit.collate(batch[::-1])
    ),
    "a collate function that drops": lambda: data.DataLoader(
        with_bad_label(), 4, collate_fn=lambda batch: kit.collate(batch[1:])
    ),
    "a thread that prefetches": lambda: from_a_thread(kit.loader(with_bad_label(), shuffle=False)),
    "a filtered batch": lambda: without_the_first(kit.loader(with_bad_label(), 4, shuffle=False)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_index_counts_in_the_innermost_dataset(name):
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), LOADERS[name]())), "label-out-of-range")
    assert [(sample.dataset, sample.index) for sample in finding.samples] == [("Spoiled", 5)]


def test_an_iterable_dataset_has_only_positions():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(with_bad_label())

    batches = data.DataLoader(Stream(), 2, collate_fn=kit.collate)
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches)), "label-out-of-range")
    assert (finding.step, finding.samples[0].index, finding.samples[0].position) == (2, None, 1)


def test_steps_count_over_epochs_and_validation_is_told_apart():
    model = kit.faster_rcnn()

    def train():
        kit.fit(model, kit.loader(kit.Blocks(4)), epochs=2)
        with torch.no_grad():
            for batch in kit.loader(with_bad_label(), shuffle=False):
                model(*batch)

    finding = only(watch(train), "label-out-of-range")
    assert (finding.phase, finding.epoch, finding.step) == ("validation", 1, 2)


class Photos(kit.Blocks):
    def __init__(self, folder):
        super().__init__(8)
        self.folder = folder
        for index in range(8):
            to_pil_image(super().__getitem__(index)[0]).save(folder / f"{index}.jpg")

    def __getitem__(self, index):
        image = Image.open(self.folder / f"{index}.jpg").convert("RGB")  # blame
        return to_tensor(image), super().__getitem__(index)[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_file_is_the_one_that_the_sample_opened(tmp_path, workers):
    class Mislabelled(Photos):
        def __getitem__(self, index):
            image, target = super().__getitem__(index)
            return image, target | {"labels": target["labels"] + 9 * (index == 3)}

    batches = kit.loader(Mislabelled(tmp_path), num_workers=workers)
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches)), "label-out-of-range")
    assert finding.samples[0].file == str(tmp_path / "3.jpg")


def test_the_file_may_come_from_a_list_that_the_dataset_keeps():
    dataset = with_bad_label()
    dataset.mask_paths = [f"masks/{n}.png" for n in range(8)]
    dataset.records = [{"id": n, "path": f"scans/{n}.png"} for n in range(8)]
    (finding,) = watch(lambda: kit.fit(kit.faster_rcnn(), kit.loader(dataset)))
    assert finding.samples[0].file == "scans/5.png"


DAMAGE = {
    "image-unreadable": lambda path: path.write_bytes(path.read_bytes()[:1500]),
    "image-missing": Path.unlink,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rule", DAMAGE)
def test_an_image_that_fails_to_load(tmp_path, rule, workers):
    batches = kit.loader(Photos(tmp_path), num_workers=workers)
    DAMAGE[rule](tmp_path / "6.jpg")
    finding = only(watch(lambda: list(batches), raises=[OSError]), rule, "error")
    assert is_blamed(finding)
    assert [(s.index, s.file) for s in finding.samples] == [(6, str(tmp_path / "6.jpg"))]


def test_a_load_failure_that_the_script_skips_is_a_warning(tmp_path):
    dataset = Photos(tmp_path)
    (tmp_path / "6.jpg").write_text("<html>")

    def load():
        batches = iter(kit.loader(dataset, shuffle=False))
        for _ in range(4):
            with suppress(OSError):
                next(batches)

    assert indices(only(watch(load), "image-unreadable", "warning")) == [6]


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_index_in_the_datasets_own_code(workers):
    def remap(image, target):
        target["labels"] = torch.tensor([0, 1])[target["labels"]]  # blame

    batches = kit.loader(kit.Spoiled(remap), num_workers=workers)
    finding = only(watch(lambda: list(batches)), "index-out-of-bounds", "error")
    assert is_blamed(finding)
    assert indices(finding) == [5]


def as_dict(batch):
    """Ultralytics' arrangement."""
    images, rows = yolo_kit.collate(batch)
    return {"img": images, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}


def as_lists(batch):
    """DETR's."""
    targets = [{"labels": rows[:, 0].long(), "boxes": rows[:, 1:]} for _, rows in batch]
    return {"pixel_values": torch.stack([image for image, _ in batch]), "labels": targets}


def as_padded(batch):
    tables = torch.nn.utils.rnn.pad_sequence([rows for _, rows in batch], batch_first=True)
    return {"images": torch.stack([image for image, _ in batch]), "tables": tables}


class Classifier(torch.nn.Module):
    def __init__(self, labels_of):
        super().__init__()
        self.net, self.labels_of = yolo_kit.network(), labels_of

    def forward(self, batch):
        scores = self.net(next(iter(batch.values()))).mean((0, 2, 3))[5:]
        labels = self.labels_of(batch).long().flatten() * 1 + 0
        return F.cross_entropy(scores.expand(len(labels), -1), labels)


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize(
    ("collate", "labels_of"),
    [
        (as_dict, lambda batch: batch["cls"]),
        (as_dict, lambda batch: 1 - batch["cls"]),  # the value is not in the batch at all
        (as_lists, lambda batch: torch.cat([target["labels"] for target in batch["labels"]])),
        (as_padded, lambda batch: batch["tables"][..., 0]),
    ],
)
def test_batches_of_models_with_no_known_contract(collate, labels_of):
    model = Classifier(labels_of)
    batches = data.DataLoader(yolo_kit.Spoiled(0, 5), 4, True, collate_fn=collate)
    findings = watch(lambda: [model(batch).backward() for batch in batches])
    assert indices(only(findings, "label-out-of-range")) == [10]


def by_flat_cell(output, rows):
    image, row, column = yolo_kit.cells(rows)
    return output.flatten(2)[image, :, row * yolo_kit.GRID + column].mean()


def by_python_numbers(output, rows):
    cells = zip(*(each.tolist() for each in yolo_kit.cells(rows)), strict=True)
    return sum(output[image, 0, row, column] for image, row, column in cells)


def by_shifted_label(output, rows):
    return F.cross_entropy(yolo_kit.at_objects(output, rows), rows[:, 1].long() * 2 + 3)


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize(
    ("loss", "column", "value"),
    [(by_flat_cell, 2, 1.0), (by_python_numbers, 2, 1.0), (by_shifted_label, 0, 2.0)],
)
def test_a_loss_outside_the_model_whose_index_is_no_column_of_the_targets(loss, column, value):
    model, batches = yolo_kit.network(), yolo_kit.loader(yolo_kit.Spoiled(column, value))
    (finding,) = watch(
        lambda: [loss(model(x), rows).backward() for x, rows in batches], [IndexError]
    )
    assert indices(finding) == [10]


def test_any_exception_gets_its_step_and_its_sample():
    def look_up(output, rows):
        weights = [{0: 1.0, 1: 2.0}[int(label)] for label in rows[:, 1]]  # blame
        return output.mean() * sum(weights)

    batches = yolo_kit.loader(yolo_kit.Spoiled(0, 5))
    findings = watch(lambda: yolo_kit.fit(yolo_kit.Detector(look_up), batches), raises=[KeyError])
    finding = only(findings, "uncaught-exception", "error")
    assert (finding.message, indices(finding), is_blamed(finding)) == ("KeyError: 5", [10], True)


@pytest.mark.usefixtures("_both_modes")
def test_a_defective_library_blames_no_sample(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda n, **_: torch.arange(n) + 2**33)
    batches = kit.loader(kit.Blocks(), shuffle=False)
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches)), "index-out-of-bounds")
    assert finding.notes[0].startswith("No sample is at fault")
    assert (finding.samples, finding.location.function) == ((), "fit")
    assert finding.origin.file.endswith("detection/_utils.py")


@pytest.mark.usefixtures("_both_modes")
@pytest.mark.parametrize("function", ["randperm", "sigmoid"])
def test_only_torchvisions_safe_indexing_is_skipped_in_later_steps(monkeypatch, function):
    def batches():
        for step, batch in enumerate(kit.loader(kit.Blocks(), shuffle=False)):
            if step == 6:
                monkeypatch.setattr(torch, function, faults[function])
            yield batch

    faults = {
        "randperm": lambda n, **_: torch.arange(n) + 2**33,
        "sigmoid": lambda logits: logits[torch.tensor([0, 9])].sigmoid(),  # in filter_proposals
    }
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches())), "index-out-of-bounds")
    assert finding.step == 6


def test_it_says_when_it_cannot_tell():
    def train():
        for step, _ in enumerate(kit.loader(kit.Blocks(), shuffle=False)):
            1 / (step - 1)

    finding = only(watch(train, raises=[ZeroDivisionError]), "uncaught-exception")
    assert not finding.samples
    assert "cannot tell" in finding.notes[0]
    assert [member["index"] for member in finding.evidence["batch"]] == [2, 3]


def test_running_out_of_memory_blames_the_crowded_sample():
    class Crowded(yolo_kit.GridBlocks):
        def __getitem__(self, index):
            image, rows = super().__getitem__(index)
            return image, rows.repeat(3000, 1) if index == 4 else rows

    def greedy(output, rows):
        torch.empty(len(rows) ** 4, dtype=torch.uint8)
        return output.mean()

    batches = yolo_kit.loader(Crowded())
    findings = watch(
        lambda: yolo_kit.fit(yolo_kit.Detector(greedy), batches), raises=[RuntimeError]
    )
    assert indices(only(findings, "out-of-memory", "error")) == [4]


@pytest.mark.parametrize(("size", "index"), [(3, 5), (2, 2)])
def test_a_bad_index_after_the_loop_blames_no_sample_of_its_last_batch(size, index):
    def script():
        model = kit.mask_rcnn().eval()
        with torch.no_grad():
            for images, _ in kit.loader(kit.Blocks(4)):
                model(images)
        torch.zeros(size)[torch.tensor([index])]

    assert only(watch(script), "index-out-of-bounds").samples == ()
