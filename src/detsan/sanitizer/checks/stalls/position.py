"""Where a process is, as another of its threads sees it."""

import json
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from types import FrameType

from detsan.findings import Location, Sample
from detsan.sanitizer.attribution.naming import SampleNames, fetch_among
from detsan.sanitizer.recording import stacks, user_names

_LOADER = re.compile(r"utils[/\\]data[/\\](?:dataloader|_utils[/\\]fetch)\.py$")
_DEBUGGER = re.compile(r"[/\\](?:bdb|pdb|pydevd\w*|code)\.py$|[/\\](?:debugpy|IPython|pudb)[/\\]")
_SLOW_PACKAGE = re.compile(r"[/\\](?:_dynamo|_inductor|triton|onnx|pycocotools|faster_coco_eval)")


@dataclass(frozen=True)
class Position:
    stack: tuple[Location, ...]
    sample: Sample | None  # whose `__getitem__` is running
    sample_s: float  # for how long that has been the same sample

    @property
    def is_in_loader(self) -> bool:
        return any(_LOADER.search(frame.file) for frame in self.stack)

    @property
    def is_paused(self) -> bool:
        return any(_DEBUGGER.search(frame.file) for frame in self.stack)

    @property
    def is_slow_by_nature(self) -> bool:
        """Whether a library is compiling or scoring between two batches."""
        return not self.is_in_loader and any(_SLOW_PACKAGE.search(f.file) for f in self.stack)

    @property
    def may_be_slow(self) -> bool:
        """Whether the script seems to be saving or scoring between two batches."""
        names = (frame.function or "" for frame in self.stack)
        return not self.is_in_loader and any(map(user_names.suggests_slow_work, names))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Position":
        record = json.loads(text)
        stack = tuple(Location(**frame) for frame in record["stack"])
        return cls(stack, record["sample"] and Sample(**record["sample"]), record["sample_s"])


class Observer:
    """Looks at the thread that loads a sample, or else at the main one. It keeps no frame."""

    def __init__(self, names: SampleNames) -> None:
        self._names = names
        self._fetch: tuple[int, str] | None = None
        self.fetch_s = 0.0  # for how long one sample, or one stream's batch, has been loading

    def advance(self, seconds: float) -> None:
        frames, fetch = _frames(), None
        if found := fetch_among(frames):
            fetch = id(found[0]), str(found[1])
        elif any(frame.f_code.co_name == "fetch" for frame in frames):
            fetch = 0, ""
        self.fetch_s = self.fetch_s + seconds if fetch and fetch == self._fetch else 0.0
        self._fetch = fetch

    def position(self) -> Position:
        frames = _frames()
        stack = stacks.resolve(stacks.of_frame(next(iter(frames), None)))
        sample = self._names.being_loaded(frames)
        return Position(stack, sample, self.fetch_s if sample else 0.0)


def _frames() -> list[FrameType]:
    threads = {ident: list(_outward(frame)) for ident, frame in sys._current_frames().items()}
    main = threads.pop(threading.main_thread().ident or 0, [])
    threads.pop(threading.get_ident(), None)
    return next(filter(fetch_among, [main, *threads.values()]), main)


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
