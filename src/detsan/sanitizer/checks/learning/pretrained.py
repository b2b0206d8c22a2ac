"""Following `from_pretrained` in Transformers 5, which calls no `load_state_dict`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from detsan.runtime.import_hooks import when_imported
from detsan.runtime.patches import Function
from detsan.sanitizer.checks.learning.checkpoints import Shapes
from detsan.sanitizer.checks.learning.weights import weights_of
from detsan.sanitizer.engine.engine import Engine

_REPORTER = "log_state_dict_report"  # called at the end of each load, with what did not fit


def watch_transformers(engine: Engine, then: Callable[[nn.Module, Shapes], None]) -> None:
    """Call `then` with each loaded model, and the keys and shapes of its checkpoint."""

    def watching(original: Function) -> Function:
        def report(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            model, outcome = kwargs.get("model"), kwargs.get("loading_info")
            if engine.is_watching and isinstance(model, nn.Module) and outcome is not None:
                with engine.shield():
                    then(model, _saved_shapes(model, outcome))
            return result

        return report

    def watch(module: ModuleType) -> None:
        if hasattr(module, _REPORTER):
            engine.patches.wrap(module, _REPORTER, watching)

    engine.patches.callback(when_imported("transformers.modeling_utils", watch))


def _saved_shapes(model: nn.Module, outcome: Any) -> Shapes:
    """Transformers gives no shape for a key that the model lacks, so that one's is empty."""
    missing = set(outcome.missing_keys)
    unexpected: Shapes = dict.fromkeys(sorted(outcome.unexpected_keys), ())
    fitting = {w.key: w.shape for w, _ in weights_of(model) if w.key not in missing}
    return unexpected | fitting | {key: tuple(shape) for key, shape, _ in outcome.mismatched_keys}
