"""Loading samples again, to compare a suspect with the others.

That may change the dataset's state, so do it only when the run is about to stop.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from detsan.detection.adapters.search import parse_sample
from detsan.sanitizer.recording.rerun import undisturbed
from detsan.sanitizer.runtime.signals import suppress_own

_OTHERS = 6
_MAX_BATCH = 64
_MAX_CHANNELS = 4


def all_fail_with(dataset: Any, kind: str) -> bool:
    """Whether samples from all over the dataset raise an exception of this class."""
    indices = _spread_over(dataset)
    for index in indices:
        try:
            with undisturbed():
                dataset[index]
        except Exception as error:
            if type(error).__name__ == kind:
                continue
        return False
    return len(indices) > 1


def odd_images(dataset: Any, keys: Sequence[Any]) -> dict[int, str]:
    """The batch positions of images with an unusual dtype or channel count, each with its form."""
    if not (others := _spread_over(dataset)):
        return {}
    own = [_form_of(dataset, key) for key in keys[:_MAX_BATCH]]
    forms = Counter(filter(None, own + [_form_of(dataset, i) for i in others if i not in keys]))
    usual = max(forms, key=lambda form: (form.startswith("3 "), forms[form]), default=None)
    return {
        position: f"an image has {form}, where the others have {usual}"
        for position, form in enumerate(own)
        if form not in (None, usual)
    }


def _spread_over(dataset: Any) -> list[int]:
    with suppress(TypeError):
        if hasattr(dataset, "__getitem__") and (length := len(dataset)):
            return sorted({n * (length - 1) // (_OTHERS - 1) for n in range(_OTHERS)})
    return []


def _form_of(dataset: Any, key: Any) -> str | None:
    with suppress_own(Exception), undisturbed():
        image = parse_sample(dataset[key]).images[0]
        channels = min(image.shape) if image.ndim == 3 else 1
        if image.ndim in (2, 3) and channels <= _MAX_CHANNELS:
            dtype = str(image.dtype).removeprefix("torch.")
            return f"{channels} channel{'s' * (channels > 1)} of {dtype}"
    return None
