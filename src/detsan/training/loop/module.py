"""The Lightning module: a training step that all ranks agree on, and a validation step."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch import Tensor, nn

from detsan.findings import Finding
from detsan.models import Detections, Detector, Target
from detsan.training.data.batching import LoadedBatch
from detsan.training.evaluation.metrics import ImageResult, class_scores, mean_scores
from detsan.training.settings import Schedule

_SGD_MOMENTUM = 0.9

ResultBuilder = Callable[[int, Detections, Sequence[int], Target], ImageResult]


@dataclass(frozen=True)
class StepResult:
    """Of one optimizer step. But for `terms`, it is the same on every rank."""

    loss: float  # the mean over ranks; NaN if there was nothing to learn from
    skipped: bool
    overflowed: bool  # it was skipped only because fp16's loss scale was too high
    samples: int
    set_aside: int
    stop: int  # the highest `stop_request` of any rank
    terms: dict[str, float]


class StepModule(LightningModule):
    """Logs `train/loss`, `val/loss`, each of their terms, and `val/box_ap` and its kin."""

    def __init__(
        self, detector: Detector, schedule: Schedule, build_result: ResultBuilder, masks: bool
    ) -> None:
        super().__init__()
        self.detector = detector
        self._schedule, self._build_result, self._masks = schedule, build_result, masks
        # Set from outside, by `Fitting` and the `Supervisor`.
        self.first_step, self.rate_share = 0, 1.0
        self.total_steps = 0  # 0 leaves it to the Trainer
        self.optimizer_state: dict[str, Any] | None = None
        self.validation_losses = True
        self.skip_request = False  # skip the step under way
        self.stop_request = 0  # a signal's number, or OUT_OF_TIME
        # Read from outside.
        self.step_result: StepResult | None = None
        self.faults: list[Finding] = []
        self.scores: dict[str, float] = {}
        self.class_scores: dict[int, dict[str, float]] = {}
        self.losses: dict[str, float] = {}
        self.image_results: dict[int, ImageResult] = {}  # on rank 0
        # This rank's validation so far, by image, and the batches of the step under way.
        self._own: dict[int, tuple[ImageResult, dict[str, float]]] = {}
        self._pending: list[tuple[LoadedBatch, dict[str, Tensor]]] = []
        self._kept_statistics: Tensor | None = None

    def training_step(self, batch: LoadedBatch, batch_index: int) -> Tensor:
        self._note_faults(batch)
        if not self._pending and (statistics := self._statistics()):
            self._kept_statistics = torch.cat(statistics)
        terms = self._terms(batch)
        self._pending.append(
            (batch._replace(images=[], targets=[]), {k: v.detach() for k, v in terms.items()})
        )
        if not terms:  # every weight must still get a gradient, or the other ranks would wait
            return 0 * torch.stack([p.sum() for p in self.parameters() if p.requires_grad]).sum()
        self.log_dict({f"train/{k}": v for k, v in terms.items()}, batch_size=len(batch.rows))
        return terms["loss"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = nn.utils.clip_grad_norm_(
            self.parameters(), self._schedule.max_gradient_norm or math.inf
        )
        self.step_result = self._agree(norm)
        self._pending, self.skip_request = [], False
        total = self.total_steps or self.trainer.estimated_stepping_batches
        share = self._schedule.rate_share(self.first_step + self.global_step, total)
        for group in optimizer.param_groups:
            group["lr"] = group["full_lr"] * share * self.rate_share
        if self.step_result.skipped or not self.step_result.samples:
            optimizer.zero_grad()
        if self.step_result.skipped and self._kept_statistics is not None:
            statistics = self._statistics()
            kept = self._kept_statistics.split([len(each) for each in statistics])
            for buffer, values in zip(statistics, kept, strict=True):
                buffer.copy_(values)

    def on_validation_start(self) -> None:
        if self.trainer.world_size > 1:  # the checkpoint will hold rank 0's
            for buffer in self._statistics():
                dist.broadcast(buffer, 0)

    def validation_step(self, batch: LoadedBatch, batch_index: int) -> None:
        self._note_faults(batch)
        by_shape = defaultdict(list)
        for place, image in enumerate(batch.images):
            by_shape[image.shape].append(place)
        # Padding an image to the size of another would change its detections.
        for shape, places in by_shape.items():
            images, targets = [batch.images[n] for n in places], [batch.targets[n] for n in places]
            rows = [batch.rows[n] for n in places]
            terms = (
                self._terms(LoadedBatch(images, targets, rows, []))
                if self.validation_losses
                else {}
            )
            losses = {name: float(term) for name, term in terms.items()}
            with torch.autocast(self.device.type, enabled=False):  # as in prediction
                detections = self.detector.detect(images)
            for row, found, target in zip(rows, detections, targets, strict=True):
                self._own[row] = self._build_result(row, found, shape[1:], target), losses

    def on_validation_epoch_end(self) -> None:
        """Results are pooled by image, so one that two ranks were dealt counts once."""
        parts: list[Any] = [self._own] * self.trainer.world_size
        if len(parts) > 1:
            dist.gather_object(self._own, parts if self.trainer.is_global_zero else None)
        pooled, self._own = {row: each for part in parts for row, each in part.items()}, {}
        self.image_results = {row: image_results for row, (image_results, _) in pooled.items()}
        by_class = (
            class_scores(self.image_results, self._masks) if self.trainer.is_global_zero else {}
        )
        losses = [own for _, own in pooled.values()]
        means = {name: fmean(own[name] for own in losses) for name in (losses[0] if losses else ())}
        self.class_scores, self.losses = self.trainer.strategy.broadcast((by_class, means))
        self.scores = mean_scores(self.class_scores, self._masks)
        self.log_dict({f"val/{name}": value for name, value in (self.scores | self.losses).items()})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        schedule, rate = self._schedule, self._schedule.learning_rate
        pretrained = set(self.detector.pretrained_parameters())
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in learning if p not in pretrained], "full_lr": rate},
            {
                "params": [p for p in learning if p in pretrained],
                "full_lr": rate * schedule.pretrained_rate_share,
            },
        ]
        # A fused optimizer unscales fp16's gradients itself, which is too late to clip them.
        options: dict[str, Any] = {
            "weight_decay": schedule.weight_decay,
            "fused": not self._is_scaled,
        }
        optimizer: torch.optim.Optimizer
        if schedule.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, rate, _SGD_MOMENTUM, **options)
        else:
            optimizer = torch.optim.AdamW(groups, rate, **options)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        return optimizer

    @property
    def _is_scaled(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def _terms(self, batch: LoadedBatch) -> dict[str, Tensor]:
        if not batch.images:
            return {}
        terms = self.detector(batch.images, batch.targets)
        named = {f"loss_{name.removeprefix('loss_')}": term for name, term in terms.items()}
        return {"loss": torch.stack(list(terms.values())).sum(), **named}

    def _note_faults(self, batch: LoadedBatch) -> None:
        self.faults += [Finding.from_dict(json.loads(fault)) for fault in batch.faults]

    def _statistics(self) -> list[Tensor]:
        """A forward pass that meets a NaN spoils these, whatever becomes of its gradients."""
        norms = (
            m for m in self.modules() if isinstance(m, nn.BatchNorm2d) and m.track_running_stats
        )
        return [buffer for norm in norms for buffer in norm.buffers() if buffer.dim()]

    def _agree(self, gradient_norm: Tensor) -> StepResult:
        """Skipping a step on one rank alone would be a hang, so each tells all the others."""
        batches = [batch for batch, _ in self._pending]
        learned = [terms for _, terms in self._pending if terms]
        names = list(learned[0]) if learned else []
        means = {name: torch.stack([terms[name] for terms in learned]).mean() for name in names}
        measures = torch.stack([means.get("loss", gradient_norm.new_zeros(())), gradient_norm])
        counts = [sum(len(b.rows) for b in batches), sum(len(b.faults) for b in batches)]
        flags = torch.tensor([*counts, self.skip_request, self.stop_request], dtype=torch.float32)
        told = torch.cat([measures.float(), flags.to(self.device)])
        everyone = [told]
        if self.trainer.world_size > 1:
            everyone = [torch.empty_like(told) for _ in range(self.trainer.world_size)]
            dist.all_gather(everyone, told)
        # One read, since each would wait for a GPU.
        values = torch.cat([*(mean.view(1) for mean in means.values()), *everyone]).tolist()
        own, shared = values[: len(names)], values[len(names) :]
        losses, norms, samples, set_aside, vetoes, stops = (
            shared[field :: len(told)] for field in range(len(told))
        )
        is_bad = any(vetoes) or not all(map(math.isfinite, losses))
        overflowed = not is_bad and not all(map(math.isfinite, norms))
        busy = [value for value, count in zip(losses, samples, strict=True) if count]
        return StepResult(
            loss=sum(busy) / len(busy) if busy else math.nan,
            skipped=is_bad or overflowed,
            overflowed=overflowed and self._is_scaled,
            samples=round(sum(samples)),
            set_aside=round(sum(set_aside)),
            stop=round(max(stops)),
            terms=dict(zip(names, own, strict=True)),
        )
