"""Detecting mosaic and mixup, where a fault may come from another image than the named one."""

import re
from typing import Any

_MIXES = re.compile(r"mosaic|mix_?up|cut_?mix|copy_?paste", re.IGNORECASE)
_ATTRIBUTES_TO_SEARCH = re.compile(r"transform|pipeline|aug|^_?dataset", re.IGNORECASE)
_MAX_DEPTH = 8
_MAX_LENGTH = 64


def mixes_images(node: Any, depth: int = 0) -> bool:
    """Guess from the names of its flags and transforms, as used by YOLO and MMDetection."""
    if depth > _MAX_DEPTH:
        return False
    if isinstance(node, list | tuple):
        return any(mixes_images(item, depth + 1) for item in node[:_MAX_LENGTH])
    attributes = getattr(node, "__dict__", {})
    switches = [v for k, v in attributes.items() if _MIXES.search(k) and isinstance(v, bool)]
    if any(switches):
        return True
    if _MIXES.search(type(node).__name__) and not switches and attributes.get("p") != 0:
        return True
    return any(
        mixes_images(v, depth + 1) for k, v in attributes.items() if _ATTRIBUTES_TO_SEARCH.search(k)
    )
