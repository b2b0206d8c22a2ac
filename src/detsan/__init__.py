"""A sanitizer for object-detector training in PyTorch.

The names in `__all__` are the whole public interface. Each loads on first use, so that importing
detsan costs nothing and needs no torch.

PYTEST_DONT_REWRITE: `detsan run` imports this before pytest can, and pytest would warn of that.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detsan.api.callback import SanitizerCallback as SanitizerCallback
    from detsan.api.check_targets import check_targets as check_targets
    from detsan.api.datasets import check as check
    from detsan.api.datasets import fix as fix
    from detsan.api.demo import demo as demo
    from detsan.api.export import export as export
    from detsan.api.modules import DetectionData as DetectionData
    from detsan.api.modules import DetectionModule as DetectionModule
    from detsan.api.prediction import Predictor as Predictor
    from detsan.api.prediction import predict as predict
    from detsan.api.training import evaluate as evaluate
    from detsan.api.training import train as train
    from detsan.api.watching import explain as explain
    from detsan.api.watching import replay as replay
    from detsan.api.watching import run as run
    from detsan.api.watching import sanitize as sanitize
    from detsan.datasets.fix import Repair as Repair
    from detsan.detection.adapters import Adapter as Adapter
    from detsan.detection.adapters import DetectionBatch as DetectionBatch
    from detsan.errors import DetsanError as DetsanError
    from detsan.errors import SanitizerError as SanitizerError
    from detsan.findings import Finding as Finding
    from detsan.findings import Report as Report
    from detsan.findings import Rule as Rule
    from detsan.sanitizer.engine.check import Check as Check

__version__ = "0.1.0"

_EXPORTS = {
    "api.callback": ["SanitizerCallback"],
    "api.check_targets": ["check_targets"],
    "api.datasets": ["check", "fix"],
    "api.demo": ["demo"],
    "api.export": ["export"],
    "api.modules": ["DetectionData", "DetectionModule"],
    "api.prediction": ["Predictor", "predict"],
    "api.training": ["evaluate", "train"],
    "api.watching": ["explain", "replay", "run", "sanitize"],
    "datasets.fix": ["Repair"],
    "detection.adapters": ["Adapter", "DetectionBatch"],
    "errors": ["DetsanError", "SanitizerError"],
    "findings": ["Finding", "Report", "Rule"],
    "sanitizer.engine.check": ["Check"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'detsan' has no attribute {name!r}")
    return getattr(import_module(f"detsan.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext detsan`, which watches the cells that follow."""
    import_module("detsan.api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    import_module("detsan.api.notebook").unload()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
