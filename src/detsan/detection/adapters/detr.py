"""The DETR family: Transformers' models, and a separate criterion that gets outputs and targets."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.dicts import DictListAdapter
from detsan.detection.adapters.parts import is_array, is_list_of, library_of
from detsan.detection.targets import BoxConvention

_CONVENTION = BoxConvention("cxcywh", relative=True)


class DetrAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if not (
            is_list_of(part, Mapping) and ("class_labels" in part[0] or "orig_size" in part[0])
        ):
            return None
        batch = DictListAdapter().parse(part)
        return replace(batch, habit=_CONVENTION) if batch and batch.habit is None else None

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


@cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]
