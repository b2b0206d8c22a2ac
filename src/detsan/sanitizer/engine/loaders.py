"""Following DataLoaders: the indices behind each batch, and the sample behind each failure."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from detsan.crashlogs.exceptions import kinds_of
from detsan.detection.images import is_record
from detsan.errors import SanitizerError
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.events import Fetch, LoadFailure, Served
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.runtime.patches import Function
from detsan.sanitizer.runtime.signals import is_from_signal_handler

if TYPE_CHECKING:
    from detsan.sanitizer.rehearsal.loops import Rehearsal

_UNFORKED = "DataLoader workers that are not forked, which only `detsan run` can watch"


class LoaderEvents:
    def __init__(self, engine: Engine, rehearsal: "Rehearsal | None") -> None:
        self._engine, self._rehearsal, self._names = engine, rehearsal, engine.states.names
        self._passes: weakref.WeakKeyDictionary[object, LoaderPass] = weakref.WeakKeyDictionary()
        self._worker_failure: LoadFailure | None = None

    def watch_loaders(self) -> None:
        internals.watch_loaders(self._engine.patches, self)

    def pass_began(self, iterator: object, loader: Any) -> None:
        if self._engine.is_watching:
            reference = weakref.ref(iterator, lambda _: self._engine.after_deletion())
            self._passes[iterator] = LoaderPass.over(loader, reference)
            if self._rehearsal:
                self._rehearsal.pass_began(self._passes[iterator], loader)
            self._names.watch_image_readers(self._engine.patches)
            is_alone = not (self._engine.is_launched or self._engine.is_under_trainer)
            if is_alone and internals.has_unforked_workers(iterator):
                self._engine.reporter.cannot_see(_UNFORKED)

    def index_drawn(self, iterator: object, draw: Callable[[], Any]) -> Any:
        loader_pass = self._passes.get(iterator)
        if loader_pass is None:
            return draw()
        index = self._rehearsal.draw(loader_pass, draw) if self._rehearsal else draw()
        loader_pass.in_flight[internals.task_being_sent(iterator)] = index
        return index

    def next_batch(self, iterator: object, fetch: Callable[[], Any]) -> Any:
        loader_pass = self._passes.get(iterator) or self._adopt(iterator)
        if loader_pass is None:
            return fetch()
        if again := self._before_batch(loader_pass):
            return again.data.fresh()
        self._worker_failure = None
        try:
            data = self._rehearsal.fetch(loader_pass, fetch) if self._rehearsal else fetch()
        except StopIteration:
            loader_pass.exhausted = True
            self._engine.end_passes()
            self._engine.release(self._engine.state)
            raise
        except Exception as error:
            with self._engine.shield():
                if is_from_signal_handler(error):  # the script's timer, and no fault of the data
                    self._finished_keys(iterator, loader_pass)
                else:
                    self._failed(error, iterator, loader_pass)
            raise
        with self._engine.shield():
            self._served(data, self._finished_keys(iterator, loader_pass), loader_pass)
        return data

    def fetch(self, fetch: Function, fetcher: Any, index: Any, is_map_style: bool) -> Any:
        engine, thread = self._engine, self._engine.states.thread
        was_loading, thread.is_loading = thread.is_loading, True
        try:
            if is_map_style:
                collate = fetcher.collate_fn if fetcher.auto_collation else None
                engine.emit("on_fetch", event := Fetch(fetcher.dataset, index, collate))
                if event.afterwards:
                    return self._fetch_and_show(fetch, fetcher, event)
            return fetch(fetcher, index)
        finally:
            thread.is_loading = was_loading

    def _fetch_and_show(self, fetch: Function, fetcher: Any, event: Fetch) -> Any:
        collate, given = fetcher.collate_fn, []

        def noting_samples(samples: Any) -> Any:
            if type(samples) is list:
                given.extend(samples)  # the collate function may change its argument
            return collate(samples)

        fetcher.collate_fn = noting_samples
        try:
            data = fetch(fetcher, event.keys)
        finally:
            fetcher.collate_fn = collate
        for then in event.afterwards:
            with self._engine.shield():
                then(given, data)
        return data

    def describe_worker_failure(self, error: BaseException) -> LoadFailure | None:
        self._engine.hold(None)  # the main process reports it from here on
        try:
            return self._describe(error)
        except Exception:
            return None

    def worker_failed(self, description: object) -> None:
        self._worker_failure = description if isinstance(description, LoadFailure) else None

    def _adopt(self, iterator: object) -> LoaderPass | None:
        """Follow an iterator that was made before the session began."""
        with self._engine.shield():
            self.pass_began(iterator, internals.loader_like(iterator))
            if loader_pass := self._passes.get(iterator):
                loader_pass.in_flight = internals.tasks_in_flight(iterator)
        return self._passes.get(iterator)

    def _before_batch(self, loader_pass: LoaderPass) -> ServedBatch | None:
        """End the step. Returns a batch to serve again, if a check wants the step repeated."""
        engine, again = self._engine, None
        # A thread with no state of its own may be a prefetcher, which asks in the middle of a step.
        if state := engine.states.thread.state:
            engine.safe_point(flush=True)
            engine.emit("before_batch", loader_pass)
            again, state.repeat, state.calls.is_expired = state.repeat, None, True
            if again:
                state.finder.batches.keep(again)
            engine.safe_point()
        if self._rehearsal and not again:
            self._rehearsal.before_batch(loader_pass)
        return again

    def _served(self, data: Any, keys: Sequence[Any], loader_pass: LoaderPass) -> None:
        engine, state = self._engine, self._engine.state
        if not loader_pass.served:
            engine.end_passes()
        is_one_of_a_stream = len(keys) == 1 and keys[0] is None
        if is_one_of_a_stream and is_record(data):
            loader_pass.batched, loader_pass.is_regrouped = False, True
        if not keys:
            state.timeline.batch_served(loader_pass, 0)
            return
        batch = state.finder.batches.add(loader_pass, keys, data)
        if batch.first_tensor:
            state.streams.note([batch.first_tensor()])  # the snapshot was copied on this stream
        if engine.states.thread.state is None:
            engine.states.thread.first_batch = batch
        state.timeline.batch_served(loader_pass, len(keys))
        state.begin_step()
        engine.emit("on_batch", Served(batch, data))
        engine.write_progress()

    def _failed(self, error: Exception, iterator: object, loader_pass: LoaderPass) -> None:
        engine = self._engine
        failure = self._worker_failure or self._describe(error)
        keys = self._finished_keys(iterator, loader_pass)
        members = [self._names.name(loader_pass.dataset, key, n) for n, key in enumerate(keys)]
        engine.run_later()
        engine.state.load_error = id(error)
        if engine.stopper.cause is None:
            failure = replace(failure, batch=tuple(members), keys=tuple(keys))
            engine.emit("on_load_error", failure, loader_pass)

    def _describe(self, error: BaseException) -> LoadFailure:
        finding = error.finding if isinstance(error, SanitizerError) else None
        facts: dict[str, Any] = {}
        self._engine.emit("on_load_exception", error, facts)
        return LoadFailure(
            kinds=tuple(kinds_of(error)),
            message=str(error),
            stack=stacks.resolve(stacks.of_traceback(error.__traceback__)),
            sample=self._names.being_loaded(stacks.frames_of(error.__traceback__)),
            finding=finding,
            facts=facts,
        )

    def _finished_keys(self, iterator: object, loader_pass: LoaderPass) -> Sequence[Any]:
        tasks = [
            task for task in loader_pass.in_flight if internals.task_is_finished(iterator, task)
        ]
        indices = [loader_pass.in_flight.pop(task) for task in tasks]
        if not indices or (indices[-1] is None and loader_pass.batched):
            return []
        # A BatchSampler given as the sampler makes batches without the loader knowing.
        loader_pass.batched |= isinstance(indices[-1], list)
        return list(indices[-1]) if loader_pass.batched else indices[-1:]
