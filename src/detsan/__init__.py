"""A sanitizer for object-detector training in PyTorch.

The names in `__all__` are the whole public interface. Each loads on first use, so that importing
detsan costs nothing and needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detsan.api.callback import SanitizerCallback
    from detsan.api.check import check
    from detsan.api.check_targets import check_targets
    from detsan.api.demo import demo
    from detsan.api.evaluate import evaluate
    from detsan.api.explain import explain
    from detsan.api.export import export
    from detsan.api.fix import fix
    from detsan.api.modules import DetectionData, DetectionModule
    from detsan.api.predict import predict
    from detsan.api.predictor import Predictor
    from detsan.api.replay import replay
    from detsan.api.train import train
    from detsan.api.watching import run, sanitize
    from detsan.datasets.fix import Repair
    from detsan.detection.adapters import Adapter, DetectionBatch
    from detsan.errors import DetsanError, SanitizerError
    from detsan.findings import Finding, Report
    from detsan.findings.rules import Rule
    from detsan.sanitizer.engine.check import Check

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "Check",
    "DetectionBatch",
    "DetectionData",
    "DetectionModule",
    "DetsanError",
    "Finding",
    "Predictor",
    "Repair",
    "Report",
    "Rule",
    "SanitizerCallback",
    "SanitizerError",
    "check",
    "check_targets",
    "demo",
    "evaluate",
    "explain",
    "export",
    "fix",
    "predict",
    "replay",
    "run",
    "sanitize",
    "train",
]

_HOMES = {
    "Adapter": "detection.adapters",
    "Check": "sanitizer.engine.check",
    "DetectionBatch": "detection.adapters",
    "DetectionData": "api.modules",
    "DetectionModule": "api.modules",
    "DetsanError": "errors",
    "Finding": "findings",
    "Predictor": "api.predictor",
    "Repair": "datasets.fix",
    "Report": "findings",
    "Rule": "findings.rules",
    "SanitizerCallback": "api.callback",
    "SanitizerError": "errors",
    "check": "api.check",
    "check_targets": "api.check_targets",
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "export": "api.export",
    "fix": "api.fix",
    "predict": "api.predict",
    "replay": "api.replay",
    "run": "api.watching",
    "sanitize": "api.watching",
    "train": "api.train",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'detsan' has no attribute {name!r}")
    return getattr(import_module(f"detsan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
