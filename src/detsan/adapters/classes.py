"""The number of classes that an unknown model or criterion states."""

import re
from typing import Any

_ATTRIBUTES = ("num_classes", "n_classes", "num_labels", "nc")
# A pretrained backbone keeps the class count of its own task.
_OTHER_TASKS = re.compile(r"backbone|body|encoder|teacher", re.IGNORECASE)


def stated_class_count(model: Any) -> int | None:
    """The model's own count, or else the largest among its heads: an RPN states only 1."""
    if own := _count_of(model):
        return own
    parts = model.named_modules() if hasattr(model, "named_modules") else ()
    counts = (_count_of(part) for name, part in parts if not _OTHER_TASKS.search(name))
    return max(counts, default=0) or None


def _count_of(module: Any) -> int:
    for owner in (module, getattr(module, "config", None)):
        for name in _ATTRIBUTES:
            if type(count := getattr(owner, name, None)) is int:
                return max(count, 0)
    return 0
