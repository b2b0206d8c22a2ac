import builtins
import gc
import io
import sys
import weakref

import kit
import pytest
import torch
import yolo_kit
from PIL import Image
from scripts import only, watch
from torch.utils.data import dataloader
from torchvision.models import detection

import detsan
from detsan.sanitizer.checks.nonfinite.empty_mean import EmptyMeans
from detsan.sanitizer.checks.targets import torchvision as detectors


def hooks():
    classes = [torch.nn.Module, torch.Tensor, torch.optim.Optimizer, dataloader._BaseDataLoaderIter]
    classes += [detection.generalized_rcnn.GeneralizedRCNN, detection.RetinaNet]
    return (
        [dict(vars(each)) for each in classes],
        [torch.autograd.backward, Image.open, builtins.open, sys.excepthook, list(sys.meta_path)],
        [
            torch._C._dispatch_dump(name)
            for name in ("aten::index.Tensor", "aten::log", "aten::mean")
        ],
    )


def train():
    kit.fit(kit.mask_rcnn(), kit.loader(kit.Blocks(4)))


def test_it_leaves_nothing_behind(tmp_path):
    train()
    before = hooks()
    with detsan.sanitize() as report:
        train()
        torch.zeros(0).mean().nan_to_num()
    assert [report.summary[key] for key in ("steps", "samples", "not_seen")] == [2, 4, []]
    assert hooks() == before
    assert not list(tmp_path.iterdir())
    with pytest.raises(IndexError):
        torch.zeros(2)[torch.tensor([2])]


def test_it_keeps_no_model_or_batch_alive():
    with detsan.sanitize():
        model, first = kit.mask_rcnn(), None
        for images, targets in kit.loader(kit.Blocks(8)):
            first = first or weakref.ref(images[0])
            sum(model(images, targets).values()).backward()
        assert first() is None
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_an_inner_block_joins_the_outer_one():
    with detsan.sanitize() as outer:
        with detsan.sanitize() as inner:
            train()
        train()
    assert inner is outer
    assert outer.summary["steps"] == 4


def test_a_bug_in_a_check_is_a_note(monkeypatch):
    monkeypatch.setattr(detectors, "contract_of", lambda *_: {}["oops"])
    with detsan.sanitize() as report:
        train()
    assert only(report.findings, "check-failed", "note").message == "KeyError: 'oops'"
    assert report.summary["steps"] == 2


def test_a_bug_in_a_hook_on_an_operator_is_a_note(monkeypatch):
    monkeypatch.setattr(EmptyMeans, "_on_mean", lambda *_: {}["oops"])
    with detsan.sanitize() as report:
        assert torch.ones(2).mean() == 1
    only(report.findings, "check-failed", "note")


def test_a_torch_without_a_hook_says_what_is_not_checked(monkeypatch):
    monkeypatch.delattr(torch._C, "_dispatch_keyset_full_after")
    image, target = kit.Blocks()[0]
    with detsan.sanitize(on_error="report", bundles=False) as report:
        train()
        kit.faster_rcnn()([image * 255], [target])
    assert report.summary["not_seen"][0].startswith("operators' arguments")
    only(report.findings, "image-range")


def test_a_model_whose_targets_cannot_be_found_is_a_blind_spot():
    with detsan.sanitize() as report:
        model = yolo_kit.Detector(lambda output, _: output.mean())
        yolo_kit.fit(model, [(torch.rand(2, 3, 64, 64), torch.rand(2, 7))])
    assert report.summary["not_seen"] == ["the targets of Detector, which detsan could not find"]


def test_compiled_code_runs_as_one_graph_and_is_a_blind_spot():
    def loss(output, rows):
        return 2 * yolo_kit.at_objects(output, rows).square().sum() / len(rows)

    batch = next(iter(yolo_kit.loader(yolo_kit.GridBlocks())))
    model = yolo_kit.Detector(loss)
    with detsan.sanitize() as report:
        value = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(*batch)
        value.backward()
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert not report.findings
    assert torch.equal(value, model(*batch))
    assert any("torch.compile" in spot for spot in report.summary["not_seen"])


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_holds_none_of_our_operators():
    model, image = yolo_kit.network(), torch.rand(1, 3, 8, 8)
    with detsan.sanitize() as report:
        traced = torch.jit.trace(model, image)
        with torch.no_grad():
            torch.vmap(yolo_kit.Detector(lambda output, _: output.mean()))(image[None], image)
    assert "clone" not in str(traced.inlined_graph)
    assert not report.findings


def test_the_debugger_opens_at_the_fault_with_its_tensors(monkeypatch, capsys):
    def look_up():
        bad_index = torch.tensor([41]) + 1
        torch.zeros(3)[bad_index]

    monkeypatch.setattr(sys, "stdin", io.StringIO("p bad_index\ncontinue\n"))
    only(watch(look_up, on_error="pdb", checks="deferred"), "index-out-of-bounds")
    assert "tensor([42])" in capsys.readouterr().out


def test_the_lightning_callback_watches_one_fit():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = kit.faster_rcnn()

        def training_step(self, batch):
            return sum(self.model(*batch).values())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    def bad_label(image, target):
        target["labels"][0] = 9

    train()
    before, callback = hooks(), detsan.SanitizerCallback(bundles=False)
    kit.trainer(callbacks=callback).fit(Module(), kit.loader(kit.Blocks(4)))
    assert (callback.report.findings, callback.report.summary["steps"]) == ([], 2)
    with pytest.raises(detsan.SanitizerError):
        kit.trainer(callbacks=callback).fit(Module(), kit.loader(kit.Spoiled(bad_label)))
    assert only(callback.report.findings, "label-out-of-range").samples[0].index == 5
    assert hooks() == before


@pytest.mark.filterwarnings("ignore")
def test_a_traced_constant_passes_the_hooks():
    values = torch.rand(3)
    with detsan.sanitize() as report:
        traced = torch.jit.trace(lambda x: x / 255 + 0.5, values)
        assert torch.equal(traced(values), values / 255 + 0.5)
    assert not report.findings
