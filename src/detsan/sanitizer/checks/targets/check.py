"""Applying the target rules to whatever a known detector is called with."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from detsan.findings import Finding
from detsan.runtime.import_hooks import when_imported
from detsan.runtime.patches import Function, Patches
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.checks.targets import frameworks, models
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding, Repro
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.sanitizer.recording.trees import tensors_in
from detsan.targets import Objects
from detsan.targets.anchors import POOR_OVERLAP, best_overlap
from detsan.targets.batch import BatchFindings, check_batch
from detsan.targets.contract import Contract

_ANCHOR_PERIOD = 16  # a poor fit is only a note, so after these many batches it is sampled

Accusations = list[tuple[Finding, list[int]]]  # each with the faulty positions in the batch


class TargetCheck:
    def __init__(self, context: Context, stop_if_due: Callable[[], None]) -> None:
        self._context, self._stop_if_due = context, stop_if_due
        self._judged = threading.local()  # the transform of the detector that was just checked
        self._arrays = TorchArrays(context.guard.checks == "deferred")
        self._batches = 0
        self.has_checked = False

    def install(self, patches: Patches) -> None:
        def patch(detection: ModuleType) -> None:
            rcnn = detection.generalized_rcnn.GeneralizedRCNN
            for detector in (rcnn, detection.RetinaNet, detection.FCOS, detection.ssd.SSD):
                patches.wrap(detector, "forward", partial(_preceded_by, self._enter_detector))
            transform = detection.transform.GeneralizedRCNNTransform
            patches.wrap(transform, "forward", partial(_preceded_by, self._enter_transform))
            heads = detection.roi_heads.RoIHeads
            patches.wrap(heads, "forward", partial(_preceded_by, self._enter_heads))

        patches.callback(when_imported("torchvision.models.detection", patch))

    def model_called(self, call: Call) -> None:
        """For the frameworks other than torchvision, whose classes are not patched."""
        if given := frameworks.given_to(call):
            verdict = check_batch(*given, self._arrays)
            self.has_checked = True
            if verdict.findings:
                self._submit(list(frameworks.severity_overrides(verdict)), *given)

    def _enter_detector(
        self, model: Any, images: Any = None, targets: Any = None, **_: Any
    ) -> None:
        self._judged.transform = id(model.transform)
        self._check(model, images, targets)

    def _enter_transform(self, transform: Any, images: Any = None, targets: Any = None) -> None:
        """A subclass that has its own `forward` still comes through here."""
        if vars(self._judged).pop("transform", None) == id(transform):
            return
        for frame in stacks.live_frames():
            if frame.f_code.co_varnames[:1] == ("self",) and stacks.is_foreign(frame):
                model = frame.f_locals.get("self")
                is_detector = hasattr(model, "roi_heads") or hasattr(model, "anchor_generator")
                if is_detector and getattr(model, "transform", None) is transform:
                    self._check(model, images, targets)
                    return

    def _enter_heads(self, heads: Any, features: Any, proposals: Any, *_: Any, **__: Any) -> None:
        if self._is_live() and (empty := [n for n, p in enumerate(proposals) if not len(p)]):
            message = f"item {empty[0]} of the batch gets no proposals"
            remedy = "Look at rpn_score_thresh and the anchors, unless the loss is diverging."
            finding = Finding("box-unmatched", message, help=remedy)
            self._context.reporter.submit(PendingFinding(finding, stacks.capture()))

    def _is_live(self) -> bool:
        return self._context.watching and not internals.is_tracing()

    def _check(self, model: Any, images: Any, targets: Any) -> None:
        if not (self._is_live() and _are_images(images)):
            return
        with self._context.reporter.shield():
            self._judge(model, images, targets)
        self._stop_if_due()

    def _judge(self, model: Any, images: Sequence[Tensor], targets: Any) -> None:
        contract = models.contract_of(model)
        if isinstance(targets, Mapping):
            message = "the targets are one dict, not a list with a dict an image"
            remedy = "Give the DataLoader collate_fn=lambda batch: tuple(zip(*batch))."
            verdict = BatchFindings([(Finding("target-malformed", message, help=remedy), [])])
        else:
            verdict = check_batch(images, targets, contract, self._arrays)
        self.has_checked = True
        self._batches += 1
        sampled = self._batches <= _ANCHOR_PERIOD or self._batches % _ANCHOR_PERIOD == 0
        if verdict.objects and not verdict.findings and sampled:
            verdict.findings += _unmatched(model, verdict.objects)
        if verdict.findings:
            findings = _as_torchvision_takes_them(verdict, model.training)
            self._submit(findings, images, targets, contract)

    def _submit(
        self, findings: Accusations, images: Sequence[Tensor], targets: Any, contract: Contract
    ) -> None:
        """Warnings first, since an error ends the run and they may be its cause."""
        context = self._context
        repro = Repro("contract", asdict(contract), (list(images), targets))
        for finding, positions in sorted(findings, key=lambda pair: pair[0].severity == "error"):
            if targets is None and context.finder.batches.newest is None:
                finding = replace(finding, severity="note")  # most likely a dummy input
            blame = partial(self._blame, images, targets, positions)
            context.reporter.submit(PendingFinding(finding, stacks.capture(), blame, repro=repro))
            if context.reporter.stopping:
                return

    def _blame(self, images: Sequence[Tensor], targets: Any, positions: list[int]) -> Attribution:
        tensors = {n: [images[n], *tensors_in(targets[n] if targets else None)] for n in positions}
        return self._context.finder.holding(tensors, len(images))


def _preceded_by(check: Function, original: Function) -> Function:
    is_compiling = internals.is_compiling

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            check(*args, **kwargs)
        return original(*args, **kwargs)

    # TorchScript reads the original's source, but looks up its names in the wrapper's globals.
    return FunctionType(forward.__code__, original.__globals__, closure=forward.__closure__)


def _are_images(images: Any) -> bool:
    """Anything else is a mistake that torchvision names well itself."""
    if isinstance(images, Tensor):
        return images.dim() == 4 and internals.has_values(images)
    return isinstance(images, list | tuple) and all(
        internals.has_values(image) and image.dim() == 3 for image in images
    )


def _as_torchvision_takes_them(verdict: BatchFindings, training: bool) -> Accusations:
    findings = list(verdict.findings)
    objects = verdict.objects
    if objects and not any(finding.rule == "box-degenerate" for finding, _ in findings):
        # Boxes in another format were not judged one by one, and torchvision still refuses them.
        flat = (objects.boxes[:, 2:] <= objects.boxes[:, :2]).any(1)
        if (flat & np.isfinite(objects.boxes).all(1)).any():
            message = "read as x1, y1, x2, y2, some boxes have no width or no height"
            findings.append(
                (Finding("box-degenerate", message), np.unique(objects.image[flat]).tolist())
            )
    for n, (finding, positions) in enumerate(findings):
        if finding.rule == "box-degenerate":
            findings[n] = replace(finding, severity="error"), positions
        elif finding.severity == "error" and not training:
            findings[n] = replace(finding, severity="warning"), positions
    return findings


def _unmatched(model: Any, objects: Objects) -> Iterator[tuple[Finding, list[int]]]:
    anchors = models.anchor_sizes(model)
    if anchors is None or not hasattr(model.transform, "fixed_size"):
        return
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    resized = [
        sizes * f[objects.image] for f in models.resize_factors(model, objects.image_size_hw)
    ]
    overlaps = np.max([best_overlap(each, anchors) for each in resized], axis=0)
    if overlaps.min() < POOR_OVERLAP:
        width, height = resized[0][overlaps.argmin()]
        message = (
            f"no anchor fits an object of {width:.3g} x {height:.3g} px after resizing: "
            f"the best IoU is {overlaps.min():.2f}"
        )
        faulty = np.unique(objects.image[overlaps < POOR_OVERLAP]).tolist()
        yield Finding("box-unmatched", message), faulty
