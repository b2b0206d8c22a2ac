"""Following a collate function that sorts its batch, so that findings name the right samples."""

import mmap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Fetch, Served
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import tensors_in

_BATCHES = 32  # a collate function that keeps the order of so many is not looked at again
_MAX_LOADERS = 64
_GRID = 12  # pixels that are compared, along each side of an image
_SLOTS = 16384
_SLOT_BYTES = 256
_TAG_BYTES = 8


class _Orders:
    """The orders of the batches that are on their way, in memory that forked workers share."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1 + _SLOTS * _SLOT_BYTES)  # a flag says that any was posted

    def post(self, dataset: Any, keys: Sequence[Any], order: list[int]) -> None:
        if place := self._place(dataset, keys):
            slot, tag = place
            self._memory[slot] = tag + bytes(order)
            self._memory[0] = 1

    def take(self, dataset: Any, keys: Sequence[Any]) -> list[int] | None:
        if not (self._memory[0] and (place := self._place(dataset, keys))):
            return None
        slot, tag = place
        entry = self._memory[slot]
        order = list(entry[_TAG_BYTES:])
        if entry[:_TAG_BYTES] != tag or sorted(order) != list(range(len(keys))):
            return None
        self._memory[slot] = bytes(len(entry))
        return order

    @staticmethod
    def _place(dataset: Any, keys: Sequence[Any]) -> tuple[slice, bytes] | None:
        """The slot of a batch, and a tag that tells it from the others that share the slot."""
        try:
            code = hash((id(dataset), *keys))
        except TypeError:
            return None
        start, size = 1 + code % _SLOTS * _SLOT_BYTES, _TAG_BYTES + len(keys)
        tag = code.to_bytes(_TAG_BYTES, "big", signed=True)
        return (slice(start, start + size), tag) if size <= _SLOT_BYTES else None


class BatchOrderCheck(Check):
    """Puts each batch's keys in the order of its samples. It reports nothing itself."""

    covers = "the order of samples in a batch"
    runs_under_trainer = False

    def start(self) -> None:
        self._orders = _Orders()
        # How many batches are still to be looked at, by the ids of a dataset and a collate
        # function. None once the function has changed an order: then all of them are.
        self._left: dict[tuple[int, int], int | None] = {}

    def on_fetch(self, fetch: Fetch) -> None:
        loader = id(fetch.dataset), id(fetch.collate)
        left = self._left.get(loader, _BATCHES)
        if left == 0 or type(fetch.keys) is not list:
            return
        if fetch.collate is None or fetch.collate is default_collate:
            return
        if len(self._left) > _MAX_LOADERS:
            self._left.clear()
        self._left[loader] = left and left - 1
        dataset, keys = fetch.dataset, fetch.keys

        def note_order(samples: list[Any], data: Any) -> None:
            order = _order_of(samples, data) if len(samples) == len(keys) > 1 else None
            if order and (left is None or order != sorted(order)):
                self._left[loader] = None
                self._orders.post(dataset, keys, order)

        fetch.afterwards.append(note_order)

    def on_batch(self, served: Served) -> None:
        loader_pass, keys = served.loader_pass, served.record.keys
        if not loader_pass.keeps_order and (order := self._orders.take(loader_pass.dataset, keys)):
            served.record.keys = [keys[place] for place in order]


def _order_of(samples: list[Any], data: Any) -> list[int] | None:
    """For each position in the batch, the place of its sample. None if that cannot be shown."""
    given, served = [list(tensors_in(sample)) for sample in samples], list(tensors_in(data))
    return _by_identity(given, served) or _by_pixels(given, served)


def _by_identity(given: list[list[Tensor]], served: list[Tensor]) -> list[int] | None:
    """For a batch that holds tensors of its samples in a list."""
    counts = Counter(id(tensor) for sample in given for tensor in sample)
    places = {id(t): n for n, sample in enumerate(given) for t in sample if counts[id(t)] == 1}
    order = list(dict.fromkeys(places[id(t)] for t in served if id(t) in places))
    return order if len(order) == len(given) else None


def _by_pixels(given: list[list[Tensor]], served: list[Tensor]) -> list[int] | None:
    """For images that are stacked, with or without padding at the right and the bottom."""
    stack = next((t for t in served if _is_image(t, 4) and len(t) == len(given)), None)
    firsts = (next((t for t in sample if _is_image(t, 3)), None) for sample in given)
    images = [image for image in firsts if image is not None]
    if stack is None or len(images) < len(given):
        return None
    height, width = (min(t.shape[axis] for t in (stack, *images)) for axis in (-2, -1))
    grid = ..., slice(0, height, height // _GRID + 1), slice(0, width, width // _GRID + 1)
    places = {tuple(plain(t)[grid].flatten().tolist()): n for n, t in enumerate(images)}
    order = [places.get(tuple(pixels), -1) for pixels in plain(stack)[grid].flatten(1).tolist()]
    return order if sorted(order) == list(range(len(given))) else None


def _is_image(tensor: Tensor, axes: int) -> bool:
    is_dense = tensor.is_cpu and not (tensor.is_nested or tensor.is_sparse)
    return is_dense and tensor.dim() == axes
