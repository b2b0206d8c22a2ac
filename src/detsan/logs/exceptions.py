"""Looking up a live exception in the table of known error messages."""

from collections.abc import Iterator, Sequence

from detsan.findings import Finding
from detsan.logs.signatures import Cause, Signature, contains_any, index_evidence, matches_in

_MAX_MESSAGE = 300
_MAX_LINES = 20  # read from each end of a message, which may print a whole model or tensor


def finding_for_exception(kinds: Sequence[str], text: str, while_loading: bool = False) -> Finding:
    """Return an error with the rule that the exception proves, or else `uncaught-exception`.

    Args:
        kinds: The names of the exception's class and then of its base classes.
        text: Its message.
        while_loading: Whether it was raised while a dataset loaded a sample or a batch.
    """
    first_line = next((line for line in text.splitlines() if any(map(str.isalnum, line))), "")
    message = f"{kinds[0]}: {first_line.strip()[:_MAX_MESSAGE]}".removesuffix(": ")
    evidence: dict[str, str | int] = {"exception": kinds[0]}
    for line, signature, numbers in _matches(kinds, text):
        if signature.ends_context:
            return Finding("device-error", message, evidence=evidence)
        evidence.update(index_evidence(line, numbers))
        for cause in signature.causes:
            if _is_proven(cause, line, numbers, while_loading):
                return Finding(
                    cause.rule, message, "error", why=cause.why, help=cause.help, evidence=evidence
                )
    return Finding("uncaught-exception", message, evidence=evidence)


def is_secondary(kinds: Sequence[str], text: str) -> bool:
    """Whether the exception is probably the result of another process's failure."""
    return any(signature.follows_peer for _, signature, _ in _matches(kinds, text))


def _matches(kinds: Sequence[str], text: str) -> Iterator[tuple[str, Signature, dict[str, float]]]:
    """Match the exception's lines as a log would show them, under each of its class names."""
    first, *others = text.strip().splitlines() or [""]
    # A worker's or TorchScript's message contains a traceback, whose indented source lines may
    # quote any message.
    others = [line for line in others if not line.startswith(" ")]
    del others[_MAX_LINES:-_MAX_LINES]
    for line in (*(f"{kind}: {first}" for kind in kinds), *others):
        for signature, numbers in matches_in(line):
            yield line, signature, numbers


def _is_proven(cause: Cause, line: str, numbers: dict[str, float], while_loading: bool) -> bool:
    return (
        cause.proves
        and (while_loading or not cause.while_loading)
        and (not cause.in_message or contains_any(line, cause.in_message))
        and (not cause.when or cause.when(**numbers))
    )
