"""The exceptions that detsan raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detsan.findings import Finding


class DetsanError(Exception):
    """Bad input or misuse. The message names the cause; the CLI prints it and exits 2."""


class MissingExtraError(DetsanError, ImportError):
    """A feature needs packages that the base install leaves out."""


class SanitizerError(RuntimeError):
    """Stops a watched run at its first error.

    PyTorch rebuilds an exception from its text when it crosses a worker or a replica, so the
    text is the only argument that is needed.
    """

    def __init__(self, message: str, finding: "Finding | None" = None) -> None:
        super().__init__(message)
        self.finding = finding
