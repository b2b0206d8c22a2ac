"""Naming an exception's defect from its type and its text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from detsan.findings import Finding

_MAX_MESSAGE = 300


@dataclass(frozen=True)
class Symptom:
    rule: str
    pattern: str  # searched in "Type BaseType ...: message"
    help: str = ""
    while_loading: bool = False  # it means this only in a dataset's own code


_SYMPTOMS = (
    Symptom(
        "image-missing",
        r"FileNotFoundError.*\.(jpe?g|png|bmp|tiff?|webp|npy|dcm)\b|No such file.*\.(jpe?g|png)\b",
        while_loading=True,
    ),
    Symptom(
        "image-unreadable",
        r"UnidentifiedImageError|DecompressionBomb|image file is truncated|Truncated File Read"
        r"|broken (data stream|PNG file)|unrecognized data stream|decoder error|!_?s?src\.empty"
        r"|!ssize\.empty|Unsupported image file|Image is incomplete or truncated"
        r"|Expected a non empty (file|1-dimensional)|Not a JPEG file|Out of bound read in decode",
        while_loading=True,
    ),
    Symptom(
        "loader-resources",
        r"Bus error|out of shared memory|unable to (write to|allocate shared memory|open shared)"
        r"|items of ancdata|Too many open files",
    ),
    Symptom(
        "out-of-memory",
        r"OutOfMemoryError|\bMemoryError|out of memory|can't allocate memory|std::bad_alloc"
        r"|DataLoader worker .* killed by signal: Killed",
    ),
    Symptom(
        "model-config",
        r"Anchors should be Tuple|match between the number of feature maps",
        "Give AnchorGenerator one tuple of sizes and one of ratios for each feature level.",
    ),
    Symptom(
        "rank-divergence",
        r"Expected to have finished reduction in the prior iteration",
        "Some weights had no part in the last loss. Give every rank the same loss terms in every "
        "step, or pass find_unused_parameters=True.",
    ),
    Symptom(
        "index-out-of-bounds",
        r"IndexError.*(is out of bounds for dimension|out of range for tensor of size)",
    ),
    Symptom(
        "target-malformed",
        r"stack expects each tensor to be equal size|each element in list of batch should be",
        "Samples differ in size, so give the DataLoader collate_fn=lambda b: tuple(zip(*b)).",
        while_loading=True,
    ),
    Symptom(
        "library-bug",
        r"operator torchvision::\w+ does not exist|Couldn't load custom C\+\+ ops",
    ),
)

# What a process says when another has failed.
_ECHO = re.compile(
    r"Connection (closed|reset) by (peer|remote)|Broken pipe|remote process exited"
    r"|ChildFailedError|ProcessRaisedException|ProcessExitedException"
    r"|DistBackendError|DistNetworkError|CalledProcessError"
)


def finding_for_exception(kinds: Sequence[str], text: str, while_loading: bool = False) -> Finding:
    """An error for an exception with these classes, its own first."""
    whole = f"{' '.join(kinds)}: {text}"
    first_line = next((line for line in text.splitlines() if any(map(str.isalnum, line))), "")
    message = f"{kinds[0]}: {first_line.strip()[:_MAX_MESSAGE]}".removesuffix(": ")
    evidence = {"exception": kinds[0]}
    for symptom in _SYMPTOMS:
        if (while_loading or not symptom.while_loading) and re.search(symptom.pattern, whole):
            return Finding(symptom.rule, message, "error", help=symptom.help, evidence=evidence)
    return Finding("uncaught-exception", message, evidence=evidence)


def is_secondary(kinds: Sequence[str], text: str) -> bool:
    return bool(_ECHO.search(f"{' '.join(kinds)}: {text}"))
