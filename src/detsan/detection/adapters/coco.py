"""Lists of COCO's own annotation records, as torchvision's CocoDetection returns them."""

from collections.abc import Mapping
from typing import Any

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.parts import is_list_of
from detsan.detection.targets import BoxConvention


class CocoAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if not is_list_of(part, list) or not any(part):
            return None
        if not all(_is_record(record) for records in part for record in records):
            return None
        targets = [
            {"boxes": [r["bbox"] for r in records], "labels": [r["category_id"] for r in records]}
            for records in part
        ]
        return DetectionBatch((), targets, habit=BoxConvention("xywh"))


def _is_record(item: Any) -> bool:
    return isinstance(item, Mapping) and "bbox" in item and "category_id" in item
