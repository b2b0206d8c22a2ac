"""The exceptions that detsan raises on purpose."""


class DetsanError(Exception):
    """Bad input or misuse. The message names the cause; the CLI prints it and exits 2."""


class MissingExtraError(DetsanError, ImportError):
    """A feature needs packages that the base install leaves out."""
