"""The exceptions that detsan raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from detsan.findings import Finding


class DetsanError(Exception):
    """Bad input or misuse. The message names the cause; the CLI prints it and exits 2."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only be of detsan's own code."""
        return [f"{type(self).__name__}: {self}"]


class MissingExtraError(DetsanError, ImportError):
    """A feature needs packages that are not in the base install."""


class SanitizerError(RuntimeError):
    """Stops a watched run at its first error.

    Only the message is required, because PyTorch rebuilds an exception from its message when it
    comes from a DataLoader worker or a DataParallel replica.
    """

    def __init__(self, message: str, finding: "Finding | None" = None) -> None:
        super().__init__(message)
        self.finding = finding

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback. The finding has been shown in full."""
        return [f"SanitizerError: {self}"]


def mark_reported(error: BaseException) -> None:
    """Note that the finding for this exception has been printed."""
    vars(error)["detsan_reported"] = True


def was_reported(error: BaseException) -> bool:
    return "detsan_reported" in vars(error)
