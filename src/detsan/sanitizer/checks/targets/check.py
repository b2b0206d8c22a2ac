"""Finding the targets of any model, in its calls or else in the loader's batches."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.adapters.search import find_images
from detsan.detection.targets.batch import BatchCheck, BatchFindings
from detsan.detection.targets.contract import Contract
from detsan.detection.targets.images import check_image
from detsan.detection.targets.inference import MAX_RELATIVE
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.checks.targets.arrays import (
    WITHOUT_MASKS,
    as_tensors,
    begin_check,
    image_ranges,
    shapes_of,
)
from detsan.sanitizer.checks.targets.held import HeldFindings
from detsan.sanitizer.checks.targets.inferred import InferredTargets, Suspicion
from detsan.sanitizer.checks.targets.models import Model, describe_model
from detsan.sanitizer.checks.targets.step import (
    Attribute,
    TargetStep,
    submit_all,
    with_overrides,
)
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Failure, Forward
from detsan.sanitizer.engine.pending import PendingFinding, Repro
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.readback import TorchArrays, plain, read_values
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_SERVED = 4  # batches that a script may fetch ahead
_MAX_LOADERS = 64
_MAX_REPORTS = 20  # of one rule, for one module or loader with no contract
_NO_CONTRACT = Contract(image_max=None)


@dataclass
class _Found:
    """A batch's targets as NumPy arrays, and what is needed to report them."""

    batch: DetectionBatch
    source: InferredTargets
    stack: stacks.Stack
    attribute: Attribute
    class_count: int | None = None
    is_finite_checked: bool = False


@dataclass
class _Loop:
    images: Sequence[Any] = ()  # stand-ins for the latest images, for a criterion that gets none
    served: deque[tuple[LoaderPass, _Found]] = field(
        default_factory=lambda: deque(maxlen=_MAX_SERVED)
    )
    held: HeldFindings = field(default_factory=HeldFindings)


class TargetCheck(Check):
    def start(self) -> None:
        self._models: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
        self._loaders: dict[int, InferredTargets] = {}  # by the dataset's id

    @property
    def _loop(self) -> _Loop:
        return self.engine.state.scratch(_Loop)

    @property
    def _step(self) -> TargetStep:
        return self.engine.state.scratch(TargetStep)

    def on_batch(self, batch: ServedBatch, data: Any) -> None:
        loader_pass = batch.loader_pass
        if loader_pass.epoch is None:  # no loss gets these targets, unless the pass has just begun
            is_needed = self.engine.state.is_sampled
        else:
            is_needed = not self._step.has_contract
        if not (is_needed and self.engine.checks_targets):
            return
        loop = self._loop
        data = data if loader_pass.batched else [data]
        found = parse_batch(data)
        loop.images = shapes_of(found.images if found else find_images(data))
        if found is None:
            return
        if len(self._loaders) > _MAX_LOADERS:
            self._loaders.clear()
        if (source := self._loaders.get(id(loader_pass.dataset))) is None:
            source = InferredTargets("the loader", self.engine.settings, is_given=False)
            self._loaders[id(loader_pass.dataset)] = source
        stack, found = stacks.capture(), replace(found, images=loop.images, votes=source.votes)

        def keep(values: list[Any]) -> None:
            # They are copied, since the script may change its targets before they are checked.
            if host := found.with_values([value.copy() for value in values]):
                attribute = partial(self._in_batch, batch, len(host.targets))
                loop.served.append((loader_pass, _Found(host, source, stack, attribute)))

        self._read_soon(found.values_to_read(), keep, defer=False)

    def on_forward(self, forward: Forward) -> None:
        if not self.engine.checks_targets:
            return
        model, inputs = self._model_of(forward.module), (forward.args, forward.kwargs)
        if model.adapter:
            self._take(model.parse_call(*inputs), model, forward.call)
        elif not model.has_known_part:  # a wrapper may convert the targets for its known part
            found = parse_batch(inputs, self._loop.images)
            if len(images := found.images if found else find_images(inputs)):
                self._loop.images = shapes_of(images)
            self._take(found, model, forward.call)

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (call := self.engine.state.calls.running) and self.engine.checks_targets:
            model = self._model_of(module)
            if model.adapter:
                self._take(model.parse_call(args, kwargs), model, call)
            # A criterion's targets are worth a second look only if predictions come with them.
            elif (found := parse_batch((args, kwargs), self._loop.images)) and (
                found.predictions is not None
            ):
                self._take(found, model, call)

    def on_output(self, forward: Forward, output: Any) -> None:
        """In validation the boxes often go only to a metric, and may be in any convention."""
        if not forward.call.grad_enabled:
            for loader_pass, found in self._loop.served:
                if loader_pass.epoch is None and not found.is_finite_checked:
                    found.is_finite_checked = True
                    self._check_finite(found)

    def before_backward(self, backward: Backward) -> None:
        if self._loop.served:
            self.read([], lambda _: self._check_served())  # after the reads of this step's calls

    def after_backward(self, backward: Backward) -> None:
        step, state = self._step, self.engine.state
        if not (step.has_found_any or state.timeline.steps) and self.engine.checks_targets:
            modules = state.calls.learning_modules()
            name = type(internals.uncompiled(modules[0])).__name__ if modules else "the model"
            self.engine.reporter.cannot_see(f"the targets of {name}, which detsan could not find")
        step.is_checked = False

    def after_step(self, optimizer: Optimizer) -> None:
        self._release(is_last=False)

    def before_batch(self, loader_pass: LoaderPass) -> None:
        step, served = self._step, self._loop.served
        step.is_checked = False
        while served and served[0][0] is not loader_pass:
            served.popleft()
        self._release(is_last=False)

    def on_failure(self, failure: Failure) -> None:
        if self.engine.state.calls.awaits_backward and not self.engine.is_device_dead:
            self._check_served()

    def finish(self) -> None:
        self._release(is_last=True)

    def _model_of(self, module: nn.Module) -> Model:
        if (model := self._models.get(module)) is None:
            model = self._models[module] = describe_model(module, self.engine)
        return model

    def _take(self, found: DetectionBatch | None, model: Model, call: Call) -> None:
        """Check a call's targets, as soon as their values are on the host."""
        if found is None:
            return
        source, values = model.targets, found.values_to_read()
        extras = image_ranges(found.images) if found.contract else []
        if found.predictions is not None and source.predicts_relative is None:
            extras = [plain(found.predictions).abs().amax()] if not found.contract else extras
        stack = call.stack if self.engine.state.calls.running is None else stacks.capture()
        if not found.contract:
            found = replace(found, images=shapes_of(found.images), predictions=None)
        found = replace(found, votes=source.votes)

        def check(read: list[Any]) -> None:
            batch, read_extras = found.with_values(read[: len(values)]), read[len(values) :]
            if batch is None:
                return
            attribute = partial(self._in_call, call, len(batch.targets))
            host = _Found(batch, source, stack, attribute, model.class_count)
            self._step.is_checked = self._step.has_found_any = True
            if batch.contract:
                self._step.has_contract |= call.grad_enabled
                self._check_contract(host, batch.contract, read_extras)
                return
            if read_extras:
                source.predicts_relative = not read_extras[0] > MAX_RELATIVE
            (self._check_inferred if call.grad_enabled else self._check_finite)(host)

        self._read_soon([*values, *extras], check, self.engine.settings.checks == "deferred")

    def _check_served(self) -> None:
        served, step = self._loop.served, self._step
        while served:
            loader_pass, found = served.popleft()
            if loader_pass is not self.engine.state.timeline.current or step.has_contract:
                continue
            step.has_found_any = True
            (self._check_finite if step.is_checked else self._check_inferred)(found)

    def _check_contract(self, found: _Found, contract: Contract, ranges: list[Any]) -> None:
        batch = found.batch

        def report(result: BatchFindings) -> None:
            if findings := with_overrides(result.findings, batch.severity_overrides):
                targets = [as_tensors(target) for target in batch.targets]
                repro = Repro("contract", asdict(contract), (list(batch.images), targets))
                submit_all(self.engine, findings, found.stack, found.attribute, repro)

        check = begin_check(batch, contract, WITHOUT_MASKS)
        result = check.finish(check.to_read)
        for position, (lowest, highest) in enumerate(ranges[0] if ranges else ()):
            if finding := check_image("float", lowest, highest, contract):
                result.add(finding, [position])
        report(result)
        if not result.findings:
            self._check_masks(batch, contract, lambda check, read: report(check.finish(read)))

    def _check_inferred(self, found: _Found) -> None:
        batch, source = found.batch, found.source
        check = begin_check(batch, _NO_CONTRACT, WITHOUT_MASKS)
        result = check.gather(check.to_read)
        source.observe(batch, result.objects, self._class_count(found), self._head_width())
        self._hold(found, source.check(batch, result))
        if text := source.assumption():
            self.engine.reporter.assume(text, source.name)
        elif not source.are_boxes and source.is_settled:
            self.engine.reporter.cannot_see(f"the targets of {source.name}, which are not boxes")

        def hold(check: BatchCheck, read: list[Any]) -> None:
            self._hold(found, source.check_masks(batch, check.gather(read).objects))

        contract = replace(_NO_CONTRACT, convention=source.inference.convention)
        self._check_masks(batch, contract, hold)

    def _check_finite(self, found: _Found) -> None:
        boxes = (target.get("boxes") for target in found.batch.targets)
        if not all(np.isfinite(own).all() for own in boxes if isinstance(own, np.ndarray)):
            check = begin_check(found.batch, _NO_CONTRACT, WITHOUT_MASKS)
            self._hold(found, found.source.check_finite(check.gather(check.to_read).objects))

    def _check_masks(
        self, batch: DetectionBatch, contract: Contract, then: Callable[[BatchCheck, Any], None]
    ) -> None:
        """Reducing masks to their extents is slow, so only some steps do it."""
        if self.engine.state.is_sampled and any("masks" in target for target in batch.targets):
            check = begin_check(batch, contract, TorchArrays(deferred=False))
            self._read_soon(check.to_read, partial(then, check), defer=False)

    def _hold(self, found: _Found, suspicions: list[Suspicion]) -> None:
        source, step_info = found.source, self.engine.state.timeline.step_info
        for suspicion in suspicions:
            finding = suspicion.finding
            kind = finding.rule, finding.severity, frozenset(suspicion.conventions)
            source.reported[kind] += 1
            if source.reported[kind] <= _MAX_REPORTS:
                attribute = partial(found.attribute, suspicion.positions)
                pending = PendingFinding(finding, found.stack, attribute).pinned(step_info())
                self._loop.held.add(pending, suspicion, source)

    def _release(self, is_last: bool) -> None:
        if held := self._loop.held:
            state = self.engine.state
            if "non-finite-value" in state.rules and not state.failed:
                held.drop_step()  # the script has handled this batch, and that finding names it
            findings = self.engine.reporter.report.findings if state.failed else []
            for pending in held.release(
                {f.rule for f in findings if f.severity == "error"}, is_last
            ):
                self.engine.submit(pending)

    def _class_count(self, found: _Found) -> int | None:
        """That of the module that gets the targets, or else of the step's other modules."""
        if found.class_count:
            return found.class_count
        modules = self.engine.state.calls.learning_modules()
        stated = max((self._model_of(module).class_count or 0 for module in modules), default=0)
        columns = found.batch.num_classes  # of the logits, one of which may mean "no object"
        return (columns if columns and stated != columns - 1 else stated) or None

    def _head_width(self) -> int | None:
        modules = self.engine.state.calls.learning_modules()
        return (
            max((self._model_of(module).head_width or 0 for module in modules), default=0) or None
        )

    def _read_soon(self, values: list[Any], then: Callable[[list[Any]], None], defer: bool) -> None:
        """Read at once on a CPU. Otherwise copy the values, which may change before the read."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not all(map(internals.has_values, tensors)):
            return
        if not defer and all(tensor.is_cpu for tensor in tensors):
            then(read_values(values, deferred=False))
        else:
            self.read([plain(v).clone() if isinstance(v, Tensor) else v for v in values], then)

    def _in_call(self, call: Call, size: int, positions: list[int]) -> Attribution:
        finder = self.engine.state.finder
        layout = next((layout for layout in finder.layouts(call) if layout.size == size), None)
        if layout is None:
            return finder.holding({position: [] for position in positions}, size)
        blame = finder.at_positions(layout, positions, "the offending value")
        if (batch := blame.batch) and 0 < len(find_images(batch.layout().tree)) < len(batch.keys):
            return finder.unknown(batch)  # the collate function has dropped samples
        return blame

    def _in_batch(self, batch: ServedBatch, size: int, positions: list[int]) -> Attribution:
        finder = self.engine.state.finder
        if size != len(batch.keys):  # the collate function has dropped samples
            return finder.unknown(batch)
        return finder.at_positions(batch.layout(), positions, "the offending value")
