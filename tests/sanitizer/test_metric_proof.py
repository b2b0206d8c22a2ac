"""Scoring a validation again, and comparing that with the script's figure."""

import io
import itertools
import logging
import sys
import types
from contextlib import redirect_stdout
from functools import partial

import kit
import lightning
import metric_kit as mk
import numpy as np
import pytest
import scoring_kit as sk
import torch
from metric_kit import Learner, Metric, fit, predict, printing, proved
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scripts import is_blamed, only, run_script, torchrun
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import box_convert

from detsan.sanitizer import internals
from detsan.sanitizer.checks.evaluation import copies
from detsan.sanitizer.evaluators import proof as proof_module


def result(validate, epochs=2, model=None, **options):
    """The proof of a run that must have no finding."""
    proof, findings = proved(partial(fit, validate, model, epochs), **options)
    assert findings == []
    return proof


def holds(validate, epochs=2, model=None):
    proof = result(validate, epochs, model)
    assert proof.status == "ok", proof.text
    assert "close to" not in proof.text
    assert "near 0" not in proof.text
    return proof.text


def fails(validate, words, epochs=3, model=None):
    proof, findings = proved(partial(fit, validate, model, epochs))
    assert proof.status == "failed", proof.text
    assert words in only(findings, "metric-disagrees", "warning").message
    return findings[0]


def not_made(validate, words, **options):
    proof = result(validate, **options)
    assert (proof.status, words in proof.text) == ("not made", True), proof.text


# A script's own metric


@pytest.mark.parametrize("name", mk.VALID)
def test_valid_definitions(name):
    holds(printing(mk.VALID[name]()), epochs=1)


@pytest.mark.parametrize("name", mk.DOUBTFUL)
def test_what_a_script_may_do_to_its_detections(name):
    line = "mAP {:.3f}" if "IoU" in name else "AP50 {:.3f}"
    proof, findings = proved(partial(fit, printing(mk.DOUBTFUL[name](), line=line), epochs=2))
    assert proof.status != "failed"
    assert findings == []


@pytest.mark.parametrize("name", mk.FAULTY)
def test_faults(name):
    make, words = mk.FAULTY[name]
    fails(printing(make(), line="AP75 {:.4f}" if "corners" in name else "AP50 {:.4f}"), words)


def test_the_line_and_the_figures_of_a_finding():
    def validate(model):
        right.append(Metric()(*(scored := predict(model))))
        print(f"AP50 {Metric(classes=range(20))(*scored):.3f}")  # blame

    right = []
    finding = fails(validate, "it is the mean over 20 classes")
    assert is_blamed(finding)
    assert finding.evidence["ours"] == pytest.approx(right[1], abs=0.01)


def test_one_validation_is_enough_for_a_clear_fault():
    finding = fails(printing(Metric(classes=range(20)), line="AP50 {:.4f}"), "20 classes", epochs=1)
    assert finding.certainty == "likely"


def test_a_name_that_states_another_iou():
    fails(printing(Metric(), line="mAP@0.5:0.95 {:.4f}"), "it is the AP50, though its name says")


@pytest.mark.parametrize(("value", "words"), [(float("nan"), "impossible"), (0.0, "too low")])
def test_figures_that_nothing_explains(value, words):
    def confident(raw):
        return mk.batched(raw * torch.tensor([1, 1, 1, 1, 5, 1]))

    validate = printing(lambda *_: value, confident, "AP50 {:.3f}")
    assert fails(validate, words, model=Learner(error=1)).certainty == "likely"


def test_a_cut_after_nms_is_named_with_its_cost():
    metric = mk.filtered(lambda side: side["scores"] > 0.7)
    proof, findings = proved(partial(fit, printing(metric, line="AP50 {:.4f}"), epochs=2))
    assert proof.text.endswith("is ours for scores above 0.7")
    assert only(findings, "detections-thresholded", "note").evidence["cut"] == 0.7


def test_classes_that_are_absent_from_a_part_of_the_validation():
    def validate(model):
        print("AP50", Metric(classes=range(20))(*predict(model, batches=part())))

    def part():
        return itertools.islice(mk.loader(), 3)

    not_made(validate, "may filter")


# Where detections come from


@pytest.mark.parametrize(
    "decode",
    [
        mk.with_offsets,
        partial(mk.with_offsets, offset=4096),
        mk.by_class,
        mk.across_classes,
        partial(mk.across_classes, offset=500),
        mk.Postprocessor(),
        lambda raw: mk.batched(raw.repeat(1, 100, 1)),
        lambda raw: [each | {"labels": each["labels"] - 1} for each in mk.batched(raw + SHIFT)],
    ],
    ids=["7680", "4096", "by class", "across", "any offset", "module", "many", "shifted ids"],
)
def test_sources(decode):
    holds(printing(Metric(), decode), epochs=1)


SHIFT = torch.tensor([0, 0, 0, 0, 0, 1])


class Decoding(Learner):
    def forward(self, images):
        output = super().forward(images)
        return output if self.training else mk.unsuppressed(output)


def test_a_models_output_with_or_without_a_later_nms():
    def suppressed(found):
        return [mk.batched([torch.column_stack(list(each.values()))])[0] for each in found]

    holds(printing(Metric(), lambda found: found), model=Decoding())
    holds(printing(Metric(), suppressed), model=Decoding())


def test_queries():
    class Queries(Learner):
        def forward(self, images):
            if (rows := super().forward(images)).ndim == 0:
                return rows
            chances = nn.functional.one_hot(rows[..., 5].long(), 3) * rows[..., 4:5] + 1e-9
            boxes = box_convert(rows[..., :4], "xyxy", "cxcywh") / mk.SIDE
            return {"pred_logits": chances.logit() - 3, "pred_boxes": boxes}

    def decode(output):
        boxes = box_convert(output["pred_boxes"], "cxcywh", "xyxy") * mk.SIDE
        each = zip(boxes, *output["pred_logits"].sigmoid().max(-1), strict=True)
        return [{"boxes": b, "scores": s, "labels": n} for b, s, n in each]

    assert result(printing(Metric(), decode), model=Queries()).status == "ok"


def test_nms_after_the_loop():
    @torch.no_grad()
    def validate(model):
        raw = torch.cat([model.eval()(images) for images, _ in mk.loader()])
        print("mAP", Metric()(mk.with_offsets(raw), [target for _, target in mk.data()]))

    holds(validate, epochs=1)


def test_an_endless_loader():
    batches = iter(mk.loader(sampler=list(range(mk.IMAGES)) * 5))
    fails(
        lambda model: print(
            "AP50", Metric(sorts=False)(*predict(model, batches=itertools.islice(batches, 6)))
        ),
        "not ranked",
    )


def test_calls_that_cannot_be_told_apart():
    def copied(raw):
        return [mk.batched([rows])[0] for rows in [each.clone() for each in raw]]

    not_made(printing(Metric(), copied), "not sure which image")


def test_tiles_and_flips():
    @torch.no_grad()
    def validate(model):
        for images, _ in mk.loader():
            mk.batched(model.eval()(images))
            mk.batched(model(images.flip(-1)))
        print("mAP 0.123")

    not_made(validate, "as with tiles or flips")


def test_too_many_bytes(monkeypatch):
    monkeypatch.setattr(copies, "MAX_BYTES", 10_000)
    not_made(printing(Metric()), "take more than")


@pytest.mark.slow
def test_two_ranks(tmp_path):
    source = """
        import metric_kit as mk, torch.distributed as dist
        from torchmetrics.detection import MeanAveragePrecision

        def predict(model):
            share = range(dist.get_rank(), mk.IMAGES, 2)
            return mk.predict(model, batches=mk.loader(sampler=share))

        def by_hand(model):
            parts = [None, None]
            dist.all_gather_object(parts, predict(model))
            print("AP50", mk.Metric()(*(first + second for first, second in zip(*parts))))

        def with_torchmetrics(model):
            metric = MeanAveragePrecision()
            metric.update(*predict(model))
            print("AP50", metric.compute()["map_50"].item())

        dist.init_process_group("gloo")
        validations = iter([by_hand, by_hand, with_torchmetrics])
        mk.fit(lambda model: next(validations)(model))
        dist.destroy_process_group()
    """
    outcome = run_script(tmp_path, source, command=torchrun())
    assert (outcome.status, outcome.report.findings) == (0, [])
    proof = outcome.report.summary["proofs"][-1]
    assert proof == {"stage": "metric", "status": "ok", "text": "your AP50 of 0.643 is ours"}


# Where figures come from


def test_loggers(tmp_path):
    logger = logging.Logger("quiet")
    logger.addHandler(logging.FileHandler(tmp_path / "log.txt"))
    with SummaryWriter(tmp_path) as writer:
        for report in (
            partial(logger.info, "mAP is %.3f"),
            lambda value: writer.add_scalar("val/AP50", torch.tensor(value), 3),
            lambda value: print("mAP:", value, file=sys.stderr),
        ):
            holds(lambda model, report=report: report(Metric()(*predict(model))), epochs=1)


def test_running_figures_and_the_best_so_far():
    def validate(model):
        for batch in mk.loader():
            print(f"mAP {Metric()(*predict(model, batches=[batch])):.4f}")
        print("best mAP 0.111")

    assert result(validate, epochs=3).status != "failed"


def test_an_old_figure_that_is_printed_again():
    not_made(printing(lambda *_: 0.013, line="AP50 {}"), "may filter", model=Learner(error=1))


def test_the_streams_stay_as_they_are(capsys):
    def validate(model):
        assert "write" not in vars(sys.stdout)  # not in training
        printing(Metric())(model)
        assert (sys.stdout, sys.stdout.write("é\n")) == (stream, 2)

    stream, get_message = sys.stdout, logging.LogRecord.getMessage
    fit(validate)
    plain = capsys.readouterr()
    holds(validate, epochs=3)
    watched = capsys.readouterr()
    assert (watched.out, plain.err) == (plain.out, "")
    assert all(line.startswith("detsan: ") for line in watched.err.splitlines())
    assert "write" not in vars(stream)
    assert logging.LogRecord.getMessage is get_message


def test_no_figure_and_an_ignored_rule():
    not_made(predict, "printed and logged no AP")
    not_made(printing(Metric(sorts=False)), "is ignored", ignore=["metric-disagrees"])


def test_validations_are_scored_ever_more_rarely(monkeypatch):
    calls, scoring_of = [], proof_module._scoring_of
    monkeypatch.setattr(proof_module, "_scoring_of", lambda s: calls.append(1) or scoring_of(s))
    monkeypatch.setattr("detsan.detection.scoring.figures.LARGE", 10)
    assert holds(printing(Metric()), epochs=10).endswith("(after 8 steps)")
    assert len(calls) == 4


# ap-near-zero


@pytest.mark.parametrize("decode", [mk.batched, mk.unsuppressed])
def test_an_ap_near_zero_with_the_scripts_own_metric(decode):
    def run():
        fit(lambda _: None, model, epochs=49)
        fit(printing(Metric(), decode), model, epochs=1)

    model = Learner(error=40)
    note = only(proved(run)[1], "ap-near-zero")
    assert "--rehearse" in note.help
    assert ("could not score" in note.notes[0]) == (decode is mk.unsuppressed)


def test_an_evaluator_that_is_skipped_until_there_are_detections():
    def run():
        fit(lambda _: None, model, epochs=49)
        fit(printing(lambda *_: 0, mk.unsuppressed), model, epochs=1)
        fit(with_torchmetrics(), model, epochs=1)

    model = Learner()
    assert proved(run)[1] == []


def test_detections_that_the_script_scales_later():
    def run():
        fit(lambda _: None, model, epochs=49)
        fit(printing(mk.changed(lambda b: b * 3), lambda raw: mk.batched(raw * third)), model, 1)

    model, third = Learner(), torch.tensor([1 / 3] * 4 + [1, 1])
    proof, findings = proved(run)
    assert (proof.status, findings) == ("not made", [])


# Evaluators


def with_torchmetrics(resets=True, key="map", **options):
    def validate(model):
        metric.update(*predict(model))
        print(f"mAP {metric.compute()[key]:.3f}")
        if resets:
            metric.reset()

    metric = MeanAveragePrecision(**options)
    return validate


@pytest.mark.parametrize(
    "options",
    [
        {"class_metrics": True},
        {"key": "map_50", "max_detection_thresholds": [1, 10, 50]},
        {"max_detection_thresholds": [1, 10, 50], "backend": "faster_coco_eval"},
        {"iou_thresholds": [0.3, 0.6]},
    ],
)
def test_torchmetrics(options):
    holds(with_torchmetrics(**options))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resets": False}, "still holds the detections of earlier validations"),
        ({"box_format": "xywh"}, "reads them as x, y, w, h"),
        ({"max_detection_thresholds": [1, 10, 50]}, "the limits are [1, 10, 50]"),
    ],
)
def test_faults_with_torchmetrics(options, words):
    fails(with_torchmetrics(**options), words, epochs=2)


def test_torchmetrics_with_a_backend_that_is_not_watched(monkeypatch):
    monkeypatch.setattr("detsan.sanitizer.checks.evaluation.COCO_MODULES", ())
    holds(with_torchmetrics(), epochs=1)
    fails(with_torchmetrics(resets=False), "earlier validations", epochs=2)


def test_a_metric_that_collects_the_folds_of_a_cross_validation():
    def validate(model):
        metric.update(*predict(model, batches=mk.loader(sampler=next(folds))))
        metric.compute()

    metric, folds = MeanAveragePrecision(), iter([range(12), range(12, 24)])
    holds(validate)


def test_large_objects_are_valid_as_corners_too():
    def change(found, _):
        found["boxes"] = torch.tensor([[5.0, 5, 100, 80]] * 3) + found["boxes"] / 50

    def validate():
        found = list(sk.predict(sk.Oracle(change)).values())
        metric.update(found, found)
        metric.compute()

    metric = MeanAveragePrecision(box_format="xywh")
    proof, findings = proved(validate)
    assert (proof.status, findings) == ("ok", [])


@pytest.mark.parametrize("is_by_batch", [False, True])
def test_lightning(is_by_batch):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.metric = Learner(), MeanAveragePrecision()

        def training_step(self, batch):
            return self.model(batch[0])

        def validation_step(self, batch):
            figures = self.metric(mk.batched(self.model(batch[0])), batch[1])
            self.log("val_map" if is_by_batch else "recall", figures["map"], batch_size=8)

        def on_validation_epoch_end(self):
            if not is_by_batch:
                self.log("val_map", self.metric.compute()["map"])
            self.metric.reset()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    trainer = kit.trainer(max_epochs=3, limit_train_batches=1, num_sanity_val_steps=0)
    proof, _ = proved(lambda: trainer.fit(Module(), mk.loader(mk.data(1)), mk.loader()))
    assert ("mean of each batch's AP" if is_by_batch else "val_map of") in proof.text
    assert proof.status == ("failed" if is_by_batch else "ok")


def coco_records(dicts, box_format="xywh"):
    return sk.records(dict(enumerate(dicts)), box_format)


def coco_truth(box_format="xywh"):
    objects = coco_records([target for _, target in mk.data()], box_format)
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n, "height": mk.SIDE, "width": mk.SIDE} for n in range(mk.IMAGES)],
        "annotations": [r | {"id": n, "iscrowd": 0, "area": 9} for n, r in enumerate(objects, 1)],
        "categories": [{"id": n} for n in range(mk.CLASSES)],
    }
    truth.createIndex()
    return truth


def summarized(results, truth=None, **params):
    evaluator = sk.score(results, truth=truth or coco_truth(), **params)
    evaluator.summarize()
    return evaluator


def test_pycocotools():
    text = holds(lambda model: summarized(coco_records(predict(model)[0])), epochs=1)
    assert text.startswith("your AP of 0.")


def test_results_that_are_never_cleared():
    def validate(model):
        results.extend(coco_records(predict(model)[0]))
        summarized(results)

    results = []
    fails(validate, "earlier validations", epochs=2)


def test_corners_on_both_sides_of_pycocotools():
    def validate(model):
        summarized(coco_records(predict(model)[0], "xyxy"), coco_truth("xyxy"))

    fails(validate, "reads them as x, y, w, h", epochs=1)


@pytest.mark.parametrize("is_shown", [False, True])
def test_a_limit_without_100_matters_only_if_its_figure_is_shown(is_shown):
    def validate(model):
        with redirect_stdout(sys.stdout if is_shown else io.StringIO()):
            summarized(coco_records(predict(model)[0]), maxDets=[1, 10, 500])

    fails(validate, "AP of -1.000", epochs=1) if is_shown else holds(validate, epochs=1)


def test_an_evaluator_with_other_settings():
    def validate(model):
        summarized(coco_records(predict(model)[0]), recThrs=np.array([0.1]))

    not_made(validate, "may ignore objects or have other settings", epochs=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evaluator_that_takes_one_batch_at_a_time(ranks, monkeypatch):
    def validate(model):
        truth, results = coco_truth(), coco_records(predict(model)[0])
        evaluator, parts = COCOeval(truth, iouType="bbox"), []
        evaluator.cocoDt = truth.loadRes(results)
        for image_id in range(0, mk.IMAGES, ranks):
            evaluator.params.imgIds = [image_id]
            evaluator.evaluate()
            parts += [np.reshape(evaluator.evalImgs, (3, 4, 1))] * ranks
        evaluator.evalImgs = list(np.concatenate(parts, 2).flatten())
        evaluator.params.imgIds = evaluator._paramsEval.imgIds = list(range(mk.IMAGES))
        evaluator.accumulate()
        with monkeypatch.context() as patch:
            patch.setattr(internals, "world_size", lambda: ranks)
            evaluator.summarize()

    holds(validate, epochs=1) if ranks == 1 else not_made(validate, "other ranks", epochs=1)


@pytest.mark.parametrize("marks_objects", [True, False])
def test_a_validator_like_those_of_ultralytics(marks_objects, monkeypatch):
    class DetectionValidator:
        args = types.SimpleNamespace(max_det=300)

        def _process_batch(self, detections, truth):
            pass

        def get_stats(self):
            return {"metrics/mAP50(B)": Metric(mk.linear, marks_objects=marks_objects)(*self.all)}

    def validate(model):
        validator = DetectionValidator()
        validator.all = scored = predict(model, partial(mk.batched, overlap=0.6))
        for validator.seen, (found, real) in enumerate(zip(*scored, strict=True), 1):
            given = {"bboxes": found["boxes"], "cls": found["labels"], "conf": found["scores"]}
            validator._process_batch(given, {"bboxes": real["boxes"], "cls": real["labels"]})
        validator.get_stats()

    module = types.SimpleNamespace(DetectionValidator=DetectionValidator)
    monkeypatch.setitem(sys.modules, "ultralytics.models.yolo.detect.val", module)
    holds(validate) if marks_objects else fails(validate, "not only the first")


@pytest.mark.simulated
@pytest.mark.parametrize("decode", [mk.batched, mk.by_class, mk.Postprocessor()])
def test_a_device_is_not_awaited_for_each_batch(decode):
    import fakecuda

    def waits(**options):
        before = fakecuda.total("syncs")
        proof, _ = proved(partial(fit, validate, Learner().cuda(), 1), checks="deferred", **options)
        return proof, fakecuda.total("syncs") - before

    validate = printing(Metric(), decode)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proof_module.MetricProof, "_is_due", lambda *_: False)
        _, without = waits()
    proof, count = waits()
    assert proof.status == "ok"
    assert count - without <= 2
