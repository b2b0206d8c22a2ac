"""Following `from_pretrained` in Transformers, which calls `load_state_dict` per key or never."""

from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

from torch import nn

from detsan.sanitizer.checks.learning.checkpoints import Shapes
from detsan.sanitizer.checks.learning.weights import weights_of
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.runtime.import_hooks import when_imported
from detsan.sanitizer.runtime.patches import Function

_REPORTER = "log_state_dict_report"  # version 5 calls it after each load, with what did not fit
_LOADER = "_load_pretrained_model"  # version 4 returns the same from this class method


class PretrainedLoads:
    def __init__(self, engine: Engine, then: Callable[[nn.Module, Shapes], None]) -> None:
        """Call `then` with each loaded model, and the keys and shapes of its checkpoint."""
        self._engine, self._then = engine, then
        self.is_running = False  # its loads of single keys also fill in the missing ones
        engine.patches.callback(when_imported("transformers.modeling_utils", self._watch))

    def _watch(self, module: ModuleType) -> None:
        base = getattr(module, "PreTrainedModel", object)
        if hasattr(module, _REPORTER):
            self._engine.patches.wrap(module, _REPORTER, self._watching_report)
        elif isinstance(method := vars(base).get(_LOADER), classmethod):
            setattr(base, _LOADER, classmethod(self._watching_load(method.__func__)))
            self._engine.patches.callback(setattr, base, _LOADER, method)

    def _watching_report(self, original: Function) -> Function:
        def report(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if (outcome := kwargs.get("loading_info")) is not None:
                with self._engine.shield():
                    keys = outcome.missing_keys, outcome.unexpected_keys, outcome.mismatched_keys
                    self._loaded(kwargs.get("model"), *keys)
            return result

        return report

    def _watching_load(self, original: Function) -> Function:
        @wraps(original)
        def load(*args: Any, **kwargs: Any) -> Any:
            self.is_running = True
            try:
                result = original(*args, **kwargs)
            finally:
                self.is_running = False
            with self._engine.shield():
                self._loaded(*result[:4])
            return result

        return load

    def _loaded(
        self, model: Any, missing: Iterable[str], unexpected: Iterable[str], mismatched: Any
    ) -> None:
        """Transformers gives no shape for a key that the model lacks, so that one's is empty."""
        if not (self._engine.is_watching and isinstance(model, nn.Module)):
            return
        # Some releases of version 4 give only the name of a key that has another shape.
        absent = {*missing, *(key for key in mismatched if isinstance(key, str))}
        shapes: Shapes = dict.fromkeys(sorted(unexpected), ())
        shapes |= {w.key: w.shape for w, _ in weights_of(model) if w.key not in absent}
        shapes |= {each[0]: tuple(each[1]) for each in mismatched if not isinstance(each, str)}
        self._then(model, shapes)
