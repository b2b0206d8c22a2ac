"""Library versions with known bugs that affect detector training."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from types import ModuleType

from detsan.findings import Finding
from detsan.findings.rules import Severity
from detsan.sanitizer.runtime.imports import when_imported
from detsan.sanitizer.runtime.signals import suppress_own


@dataclass(frozen=True)
class KnownBug:
    library: str
    versions: tuple[str, ...]  # shell patterns
    symptom: str
    report: str  # on GitHub
    severity: Severity = "warning"  # a note if it affects few of the library's users


KNOWN_BUGS = (
    KnownBug(
        "torch",
        ("1.8.0+cu111",),
        "fails in randperm on a GPU, with 'invalid device ordinal'",
        "pytorch/pytorch/issues/54245",
    ),
    KnownBug(
        "torch",
        ("1.8.1+cu111",),
        "gets garbage from randperm on a GPU, so the anchor sampler trips a device-side assert",
        "pytorch/pytorch/issues/55027",
    ),
    KnownBug(
        "torchvision",
        ("0.[0-8].*",),
        "gives NaN for uint8 images, and overflows in NMS and IoU in half precision",
        "pytorch/vision/issues/3371",
    ),
    KnownBug(
        "pycocotools",
        ("2.0.9", "2.0.10"),
        "fails in evaluation, with KeyError, if the annotations have no 'info' field",
        "pixeltable/pixeltable-yolox/issues/14",
    ),
    KnownBug(
        "supervision",
        ("0.26.0",),
        "counts a match with the first object as a miss, which lowers mAP",
        "roboflow/supervision/pull/1895",
    ),
    KnownBug(
        "gluoncv",
        ("0.[0-8].*", "0.9.[01]*"),
        "fails in Mask R-CNN's validation if training had more than one image per device",
        "apache/mxnet/issues/17485",
    ),
    KnownBug(
        "torchmetrics",
        ("0.9.*",),
        "gives a mAP of -1 for IoU thresholds of your own",
        "Lightning-AI/torchmetrics/issues/1153",
        "note",
    ),
    KnownBug(
        "albumentations",
        ("0.5.*",),
        "may round a YOLO box past 1.0, and then reject it",
        "albumentations-team/albumentations/pull/924",
        "note",
    ),
)
_LIBRARIES = tuple(dict.fromkeys(bug.library for bug in KNOWN_BUGS))


def watch_imports(found: Callable[[Finding], object], undo: ExitStack) -> None:
    """Report a known bug when its library is imported. Unused libraries do no harm."""

    def check_version(library: str, module: ModuleType) -> None:
        with suppress_own(Exception):  # bad metadata must not break the script's import
            version = getattr(module, "__version__", None) or _installed_version(library, sys.path)
            for finding in _findings(library, str(version)):
                found(finding)

    for library in _LIBRARIES:
        undo.callback(when_imported(library, partial(check_version, library)))


def bugs_installed(search_path: list[str]) -> Iterator[Finding]:
    """Yield the known bugs of the installed libraries, for a Python too old to be watched."""
    for library in _LIBRARIES:
        yield from _findings(library, _installed_version(library, search_path))


def _installed_version(library: str, search_path: list[str]) -> str:
    from importlib.metadata import distributions  # slow to import, and seldom needed

    installed = distributions(name=library, path=search_path)
    return next((found.version or "" for found in installed), "")


def _findings(library: str, version: str) -> Iterator[Finding]:
    for bug in KNOWN_BUGS:
        if bug.library == library and any(fnmatchcase(version, bad) for bad in bug.versions):
            yield Finding(
                "library-bug",
                f"{library} {version} {bug.symptom}",
                bug.severity,
                help=f"Upgrade {library}. See https://github.com/{bug.report}",
                evidence={"library": library, "version": version},
            )
