"""A sanitizer for object-detector training in PyTorch.

The names in `__all__` are the whole public interface. Each loads on first use, so that importing
detsan costs nothing and needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detsan.api.check_targets import check_targets
    from detsan.errors import DetsanError
    from detsan.findings import Finding, Report

__version__ = "0.1.0"

__all__ = [
    "DetsanError",
    "Finding",
    "Report",
    "check_targets",
]

_HOMES = {
    "DetsanError": "errors",
    "Finding": "findings",
    "Report": "findings",
    "check_targets": "api.check_targets",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'detsan' has no attribute {name!r}")
    return getattr(import_module(f"detsan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
