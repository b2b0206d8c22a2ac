"""What the target check knows about a module that the script calls. It is worked out once."""

import re
import weakref
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from detsan.detection.adapters import Adapter, DetectionBatch, adapter_for
from detsan.detection.adapters.classes import class_head_width, stated_class_count
from detsan.detection.adapters.parts import library_of
from detsan.detection.adapters.torchvision import TorchvisionAdapter
from detsan.sanitizer import internals
from detsan.sanitizer.checks.targets.inferred import InferredTargets
from detsan.sanitizer.engine.engine import Engine

_CRITERION = re.compile("Criterion|Loss")


@dataclass
class Model:
    module: "weakref.ref[nn.Module]"  # without its compiling or parallel wrapper
    adapter: Adapter | None
    has_known_part: bool  # its targets are checked where that part gets them
    class_count: int | None
    head_width: int | None  # it has no more classes than this
    targets: InferredTargets

    def parse_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DetectionBatch | None:
        module = self.module()
        if self.adapter is None or module is None:
            return None
        batch = self.adapter.parse_call(module, args, kwargs)
        if batch and internals.has_input_hooks(module):  # which may convert the targets
            return replace(batch, contract=None)
        return batch


def describe_model(module: nn.Module, engine: Engine) -> Model:
    module = internals.uncompiled(module)
    if isinstance(module, nn.DataParallel):
        module = module.module
    adapter = adapter_for(module)
    # torchvision's detectors have a check of their own, which also sees a direct `forward()`.
    has_known_part = isinstance(adapter, TorchvisionAdapter)
    if has_known_part:
        adapter = None
    elif adapter is None:
        parts = list(module.modules())[1:]
        for part in parts:
            if known := adapter_for(part):
                has_known_part = True
                if not isinstance(known, TorchvisionAdapter):
                    engine.watch_inner(part)
        for part in () if has_known_part else parts:
            kind: type = type(part)
            if _CRITERION.search(kind.__name__) and library_of(kind, "forward") != "torch":
                engine.watch_inner(part)
    targets = InferredTargets(type(module).__name__, engine.settings, is_given=True)
    count, width = stated_class_count(module), class_head_width(module)
    return Model(weakref.ref(module), adapter, has_known_part, count, width, targets)
