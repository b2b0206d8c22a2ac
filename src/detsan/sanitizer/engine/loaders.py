"""Following DataLoaders: the indices behind each batch, and the sample behind each failure."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from detsan.errors import SanitizerError
from detsan.findings import Finding, Location, Sample
from detsan.runtime.patches import Patches
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.layout import is_record
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass


@dataclass(frozen=True)
class LoadFailure:
    """What is known where a sample fails to load. It can be pickled, to leave a worker."""

    kinds: tuple[str, ...]  # the exception's classes, its own first
    message: str
    stack: tuple[Location, ...]
    sample: Sample | None
    batch: tuple[Sample, ...] = ()
    finding: Finding | None = None  # if it was one of our own checks that raised


class LoopListener(Protocol):
    def draw(self, loader_pass: LoaderPass, draw: Callable[[], Any]) -> Any: ...

    def before_batch(self, loader_pass: LoaderPass) -> ServedBatch | None:
        """Returns a batch to serve again in place of the next one, if there is one."""

    def after_batch(self, batch: ServedBatch) -> None: ...

    def load_failed(
        self, error: Exception, failure: LoadFailure, loader_pass: LoaderPass
    ) -> None: ...


class LoaderEvents:
    def __init__(self, context: Context, loop: LoopListener) -> None:
        self._context, self._loop = context, loop
        self._timeline, self._finder, self._reporter = (
            context.timeline,
            context.finder,
            context.reporter,
        )
        self._passes: weakref.WeakKeyDictionary[object, LoaderPass] = weakref.WeakKeyDictionary()
        self._worker_failure: LoadFailure | None = None

    def install(self, patches: Patches) -> None:
        self._patches = patches
        internals.watch_loaders(patches, self)

    def pass_began(self, iterator: object, loader: Any) -> None:
        if not self._context.watching:
            return
        self._passes[iterator] = LoaderPass(loader, batched=loader.batch_sampler is not None)
        self._finder.names.watch_image_readers(self._patches)

    def index_drawn(self, iterator: object, draw: Callable[[], Any]) -> Any:
        loader_pass = self._passes.get(iterator)
        if loader_pass is None:  # it began before we did
            return draw()
        index = self._loop.draw(loader_pass, draw)
        loader_pass.drawn += 1
        loader_pass.in_flight[internals.task_being_sent(iterator)] = index
        return index

    def next_batch(self, iterator: object, fetch: Callable[[], Any]) -> Any:
        loader_pass = self._passes.get(iterator)
        if loader_pass is None:
            return fetch()
        if again := self._loop.before_batch(loader_pass):
            return again.data.fresh()
        self._worker_failure = None
        try:
            data = fetch()
        except StopIteration:
            loader_pass.exhausted = True
            raise
        except Exception as error:
            with self._reporter.shield():
                self._failed(error, iterator, loader_pass)
            raise
        with self._reporter.shield():
            keys = self._finished_keys(iterator, loader_pass)
            is_one_of_a_stream = len(keys) == 1 and keys[0] is None
            if is_one_of_a_stream and is_record(data):
                loader_pass.batched, loader_pass.is_regrouped = False, True
            batch = self._finder.batches.add(loader_pass, keys, data)
            self._timeline.batch_served(loader_pass, len(keys))
            self._loop.after_batch(batch)
        return data

    def loading(self, load: Callable[[], Any]) -> Any:
        guard = self._context.guard
        was_loading, guard.in_dataset = guard.in_dataset, True
        self._context.loading_thread = threading.get_ident()
        try:
            return load()
        finally:
            guard.in_dataset = was_loading

    def describe_worker_failure(self, error: BaseException) -> LoadFailure | None:
        self._reporter.hold(None)  # the main process reports it from here on
        try:
            return self._describe(error)
        except Exception:
            return None

    def worker_failed(self, description: object) -> None:
        self._worker_failure = description if isinstance(description, LoadFailure) else None

    def _failed(self, error: Exception, iterator: object, loader_pass: LoaderPass) -> None:
        failure = self._worker_failure or self._describe(error)
        keys = self._finished_keys(iterator, loader_pass)
        members = [
            self._finder.names.name(loader_pass.loader.dataset, k, n) for n, k in enumerate(keys)
        ]
        self._loop.load_failed(error, replace(failure, batch=tuple(members)), loader_pass)

    def _describe(self, error: BaseException) -> LoadFailure:
        finding = error.finding if isinstance(error, SanitizerError) else None
        return LoadFailure(
            kinds=tuple(kind.__name__ for kind in type(error).__mro__),
            message=str(error),
            stack=stacks.resolve(stacks.of_traceback(error.__traceback__)),
            sample=self._finder.names.being_loaded(stacks.frames_of(error.__traceback__)),
            finding=finding,
        )

    def _finished_keys(self, iterator: object, loader_pass: LoaderPass) -> Sequence[Any]:
        tasks = [
            task for task in loader_pass.in_flight if internals.task_is_finished(iterator, task)
        ]
        indices = [loader_pass.in_flight.pop(task) for task in tasks]
        if not indices:
            return []
        # A BatchSampler given as the sampler makes batches without the loader knowing.
        loader_pass.batched |= isinstance(indices[-1], list)
        return list(indices[-1]) if loader_pass.batched else indices[-1:]
