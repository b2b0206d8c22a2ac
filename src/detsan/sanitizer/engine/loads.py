"""Turning the reading of checkpoints and the loading of weights into the hooks of checks."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.checkpoints import (
    SavedWeights,
    Shapes,
    shapes_in,
    summarize,
)
from detsan.sanitizer.recording.weights import Weight, is_plain, weights_of
from detsan.sanitizer.runtime.imports import when_imported
from detsan.sanitizer.runtime.patches import Function

_MAX_LOADS = 8  # of each module: a mean teacher is loaded at every step
# In Transformers, `from_pretrained` calls `load_state_dict` once per key, or never.
_REPORTER = "log_state_dict_report"  # version 5 calls it after each load, with what did not fit
_LOADER = "_load_pretrained_model"  # version 4 returns the same from this class method

_Stamp = tuple[int, int, int]  # changes when a tensor is replaced or written to


@dataclass
class Load:
    """A finished load into a module. `module` and `untouched` are the script's own objects."""

    module: nn.Module
    weights: list[Weight]  # all of the module's
    untouched: dict[Weight, Tensor]
    given: Shapes  # what the script passed, without the model's own tensors
    tables: list[SavedWeights]  # what that was taken from: the latest file, or the dicts inside it
    is_nested: bool = False  # the script passed a whole checkpoint
    is_empty: bool = False  # the script passed an empty dict
    is_pretrained: bool = False  # by Transformers' `from_pretrained`
    stack: stacks.Stack | None = None  # if it is not the current one


class LoadEvents:
    """Emits `on_checkpoint` and `on_load`, and records in `origins` which weights are loaded."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._origins = engine, engine.origins
        self._latest_file: tuple[int, list[SavedWeights]] = 0, []  # and the step that read it
        self._is_in_transformers = False

    def watch_loads(self) -> None:
        patches = self._engine.patches
        patches.wrap_public(torch, "load", self._watching_file)
        patches.wrap(nn.Module, "load_state_dict", self._watching_load)
        patches.wrap(Optimizer, "load_state_dict", self._counting)
        self._wrap_later("safetensors.torch", "load_file", self._watching_file)
        # MMEngine has its own function, which does not call torch's.
        self._wrap_later("mmengine.runner.checkpoint", "load_state_dict", self._watching_load)
        patches.callback(when_imported("transformers.modeling_utils", self._watch_transformers))

    def _wrap_later(self, library: str, name: str, make_wrapper: Function) -> None:
        def wrap(module: ModuleType) -> None:
            if hasattr(module, name):  # not yet, if this module is what imports torch
                self._engine.patches.wrap_public(module, name, make_wrapper)

        self._engine.patches.callback(when_imported(library, wrap))

    # Files

    @property
    def _tables(self) -> list[SavedWeights]:
        """The state dicts of the latest file, unless the script has trained since."""
        steps, tables = self._latest_file
        return tables if steps == self._engine.states.totals.steps else []

    def _watching_file(self, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            content = original(*args, **kwargs)
            if not internals.is_compiling():
                self._file_read(
                    content, args[0] if args else kwargs.get("f", kwargs.get("filename"))
                )
            return content

        return internals.hide_from_compiler(load, with_callees=False)

    @internals.hide_from_compiler
    def _file_read(self, content: Any, file: Any) -> None:
        engine = self._engine
        if engine.is_watching and not engine.is_loading:
            with engine.shield():
                checkpoint = summarize(content, file)
                for model in checkpoint.models:
                    self._origins.note_load(model, (weight for weight, _ in weights_of(model)))
                if checkpoint.tables or checkpoint.optimizers or checkpoint.schedulers:
                    self._latest_file = engine.states.totals.steps, checkpoint.tables
                    engine.emit("on_checkpoint", checkpoint)

    # State dicts

    def _counting(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._origins.optimizer_loads += 1
            return result

        return internals.hide_from_compiler(load_state_dict, with_callees=False)

    def _watching_load(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            finish = None if internals.is_compiling() else self._begin_load(args, kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:  # a load that raises has still copied what fits, and the script may go on
                if finish:
                    with self._engine.shield():
                        finish(getattr(result, "missing_keys", None))
            return result

        return internals.hide_from_compiler(load_state_dict, with_callees=False)

    @internals.hide_from_compiler
    def _begin_load(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        module = args[0] if args else None
        given = args[1] if len(args) > 1 else kwargs.get("state_dict")
        if not (isinstance(module, nn.Module) and isinstance(given, dict)):
            return None
        if self._is_in_transformers or not self._engine.is_watching:
            return None
        with self._engine.shield():
            if self._origins.loads_into(module) < _MAX_LOADS:
                stamps = {weight: _stamp(tensor) for weight, tensor in weights_of(module)}
                return partial(self._end_load, module, dict(dict.items(given)), stamps)
        return None

    @internals.hide_from_compiler
    def _end_load(
        self,
        module: nn.Module,
        entries: dict[Any, Any],
        stamps: dict[Weight, _Stamp],
        missing: list[str] | None,
    ) -> None:
        handed_back = self._handed_back(entries, stamps)
        skipped = None if missing is None else set(missing)
        untouched = {
            weight: tensor
            for weight, stamp in stamps.items()
            if (tensor := weight.tensor) is not None
            and (weight.key in handed_back or _was_skipped(weight, tensor, stamp, skipped))
        }
        known = {weight.key for weight in stamps}  # the others were on the meta device
        weights = [*stamps, *(w for w, _ in weights_of(module) if w.key not in known)]
        given = {key: shape for key, shape in shapes_in(entries).items() if key not in handed_back}
        nested = [] if given or handed_back else summarize(entries).tables
        tables = nested or self._tables
        self._emit(Load(module, weights, untouched, given, tables, bool(nested), not entries))

    def _handed_back(self, entries: dict[Any, Any], stamps: dict[Weight, _Stamp]) -> set[str]:
        """The keys at which the script passed the model its own weights, from `state_dict()`."""
        tensors = {
            weight.key: value
            for weight, (_, _, address) in stamps.items()
            if isinstance(value := entries.get(weight.key), Tensor)
            and is_plain(value)
            and value.data_ptr() == address != 0
        }
        if len(tensors) == len(stamps) and not self._tables:
            return set()  # filled in place from a source that we do not see
        if any(table.probe and table.probe.is_in(tensors.values()) for table in self._tables):
            return set()  # filled in place from the file
        return set(tensors)

    def _emit(self, load: Load) -> None:
        self._origins.note_load(load.module, (w for w in load.weights if w not in load.untouched))
        self._engine.emit("on_load", load)

    # Transformers

    def _watch_transformers(self, module: ModuleType) -> None:
        base = getattr(module, "PreTrainedModel", object)
        if hasattr(module, _REPORTER):
            self._engine.patches.wrap_public(module, _REPORTER, self._watching_report)
        elif isinstance(method := vars(base).get(_LOADER), classmethod):
            setattr(base, _LOADER, classmethod(self._watching_loader(method.__func__)))
            self._engine.patches.callback(setattr, base, _LOADER, method)

    def _watching_report(self, original: Function) -> Function:
        def report(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if (outcome := kwargs.get("loading_info")) is not None:
                with self._engine.shield():
                    keys = outcome.missing_keys, outcome.unexpected_keys, outcome.mismatched_keys
                    self._end_pretrained(kwargs.get("model"), *keys)
            return result

        return report

    def _watching_loader(self, original: Function) -> Function:
        @wraps(original)
        def load(*args: Any, **kwargs: Any) -> Any:
            self._is_in_transformers = True  # its loads of single keys also fill the missing ones
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_in_transformers = False
            with self._engine.shield():
                self._end_pretrained(*result[:4])
            return result

        return load

    def _end_pretrained(
        self, model: Any, missing: Iterable[str], unexpected: Iterable[str], mismatched: Any
    ) -> None:
        if not (self._engine.is_watching and isinstance(model, nn.Module)):
            return
        weights = dict(weights_of(model))
        # Some releases of version 4 give only the name of a key that has another shape.
        absent = {*missing, *(key for key in mismatched if isinstance(key, str))}
        given: Shapes = dict.fromkeys(sorted(unexpected), ())  # their shapes are not told
        given |= {weight.key: weight.shape for weight in weights if weight.key not in absent}
        given |= {each[0]: tuple(each[1]) for each in mismatched if not isinstance(each, str)}
        untouched = {w: tensor for w, tensor in weights.items() if given.get(w.key) != w.shape}
        self._emit(Load(model, list(weights), untouched, given, [], is_pretrained=True))


def _stamp(tensor: Tensor) -> _Stamp:
    return id(tensor), internals.version_of(tensor), tensor.data_ptr()


def _was_skipped(weight: Weight, tensor: Tensor, stamp: _Stamp, missing: set[str] | None) -> bool:
    """Whether the load left it alone. A missing key may be tied, or renamed by a hook."""
    is_missing = not tensor.is_inference() if missing is None else weight.key in missing
    return is_missing and _stamp(tensor) == stamp
