"""The DETR family: Transformers' models, and a separate criterion that gets outputs and targets."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from detsan.adapters.adapter import Adapter, DetectionBatch
from detsan.adapters.dicts import DictListAdapter
from detsan.adapters.parts import is_array, library_of
from detsan.targets import BoxConvention

_CONVENTION = BoxConvention("cxcywh", relative=True)


class DetrAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if outputs := _outputs_in(part):
            return _criterion_call(outputs, part)
        batch = DictListAdapter().parse(part)
        if batch and batch.habit is None and ("class_labels" in part[0] or "orig_size" in part[0]):
            return replace(batch, habit=_CONVENTION)
        return None

    def knows(self, module: Any) -> bool:
        kind: type = type(module)
        return library_of(kind, "forward") == "transformers" and "labels" in _parameters(kind)

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        kind: type = type(module)
        given = dict(zip(_parameters(kind), args, strict=False)) | kwargs
        images, batch = given.get("pixel_values"), DictListAdapter().parse(given.get("labels"))
        if batch is None or not is_array(images, 4) or "class_labels" not in given["labels"][0]:
            return None
        # Where there is a text, its phrases are the classes.
        has_text = "input_ids" in _parameters(kind)
        count = None if has_text else getattr(module.config, "num_labels", None)
        batch = replace(batch, images=given["pixel_values"])
        return batch.declare("cxcywh", relative=True, num_classes=count)


def _outputs_in(part: Any) -> Mapping[str, Any] | None:
    for item in _arguments(part):
        if isinstance(item, Mapping) and "pred_boxes" in item and "pred_logits" in item:
            return item
    return None


def _criterion_call(outputs: Mapping[str, Any], part: Any) -> DetectionBatch | None:
    batch = next(filter(None, map(DictListAdapter().parse, _arguments(part))), None)
    if batch is None:
        return None
    # The logits may hold one more column, for "no object". The criterion's own count says so.
    columns = getattr(outputs["pred_logits"], "shape", (None,))[-1]
    return replace(batch, habit=_CONVENTION, predictions=outputs["pred_boxes"], num_classes=columns)


def _arguments(part: Any) -> tuple[Any, ...]:
    return part[:4] if isinstance(part, tuple) else ()


@cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]
