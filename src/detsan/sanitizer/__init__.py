"""Watching a live process. It is a guest there, so it imports only torch, NumPy and the standard
library, and leaves a sound run exactly as it was.
"""

from detsan.runtime.settings import Settings
from detsan.sanitizer.session import Session, sanitize

__all__ = ["Session", "Settings", "sanitize"]
