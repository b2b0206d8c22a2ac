"""The number of classes that an unknown model or criterion states."""

import re
from typing import Any

_ATTRIBUTES = ("num_classes", "n_classes", "num_class", "n_class", "class_num", "num_labels", "nc")
# A pretrained backbone keeps the class count of its own task.
_OTHER_TASKS = re.compile(r"backbone|body|encoder|teacher", re.IGNORECASE)
_CLASS_HEAD = re.compile(r"cls|class", re.IGNORECASE)


def stated_class_count(model: Any) -> int | None:
    """Return the model's count, or else the largest among its heads: an RPN states only 1."""
    if count := _count_of(model):
        return count
    parts = model.named_modules() if hasattr(model, "named_modules") else ()
    counts = (_count_of(part) for name, part in parts if not _OTHER_TASKS.search(name))
    return max(counts, default=0) or None


def class_head_width(model: Any) -> int | None:
    """Return the outputs of the widest head named after classes. Each anchor may have its own."""
    last_layers = {}
    for name, part in model.named_modules():
        width = getattr(part, "out_features", None) or getattr(part, "out_channels", None)
        is_head = _CLASS_HEAD.search(name)
        if is_head and type(width) is int and not _OTHER_TASKS.search(name) and "rpn" not in name:
            # Layers in one list or Sequential differ only in their numbers.
            last_layers[re.sub(r"\d", "", name)] = width
    return max(last_layers.values(), default=None)


def _count_of(module: Any) -> int:
    for owner in (module, getattr(module, "config", None)):
        for name in _ATTRIBUTES:
            if type(count := getattr(owner, name, None)) is int:
                return max(count, 0)
    return 0
