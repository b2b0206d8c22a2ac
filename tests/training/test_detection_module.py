"""The public module and data, under a user's own Trainer."""

import re

import kit
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import detsan


@pytest.mark.slow
def test_a_users_model_and_dataset_train_and_validate():
    def lose(image, target):
        raise FileNotFoundError("5.jpg")

    torch.manual_seed(0)
    model = kit.mask_rcnn()
    module = detsan.DetectionModule(model, learning_rate=5e-3, warmup_steps=5)
    data = detsan.DetectionData(
        kit.Spoiled(lose, length=16), kit.Blocks(3), validation_batch_size=2
    )
    trainer = kit.trainer(max_epochs=20, check_val_every_n_epoch=20, accelerator="cpu")
    trainer.fit(module, datamodule=data)
    assert module.scores["box_ap50"] > 0.3
    assert module.scores["mask_ap50"] > 0.3
    assert trainer.callback_metrics["val/box_ap"] == pytest.approx(module.scores["box_ap"])
    assert {"train/loss_mask", "val/loss_classifier"} <= set(trainer.callback_metrics)
    assert {(f.rule, str(f.samples[0])) for f in module.faults} == {("image-missing", "Spoiled[5]")}


def test_it_trains_without_validation_in_mixed_precision(recwarn):
    model = kit.faster_rcnn()
    before = model.backbone[0].weight.clone()
    trainer = kit.trainer(precision="bf16-mixed", accelerator="cpu", accumulate_grad_batches=2)
    trainer.fit(detsan.DetectionModule(model), datamodule=detsan.DetectionData(kit.Blocks(6)))
    assert not torch.equal(before, model.backbone[0].weight)
    assert not [w for w in recwarn if re.search("Total length|val_dataloader", str(w.message))]
    assert trainer.limit_val_batches == 1.0  # for a later fit, with validation


def test_it_trains_under_a_trainer_with_unlimited_epochs():
    stop = LambdaCallback(on_train_batch_end=lambda own, *_: setattr(own, "should_stop", True))
    trainer = kit.trainer(max_epochs=-1, callbacks=[stop], accelerator="cpu")
    module = detsan.DetectionModule(kit.faster_rcnn())
    trainer.fit(module, datamodule=detsan.DetectionData(kit.Blocks(4)))
    assert trainer.global_step == 1
