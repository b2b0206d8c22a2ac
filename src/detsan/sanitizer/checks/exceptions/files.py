"""A file that does not exist: one that failed to open, or that left a variable None."""

import ast
import os
import re
from collections.abc import Iterator, Sequence

from torch.utils.data import Dataset

from detsan.findings import Certainty, Finding
from detsan.sanitizer.attribution.naming import is_image_path
from detsan.sanitizer.checks.exceptions.expressions import FailedFrame
from detsan.sanitizer.checks.exceptions.paths import find_meant
from detsan.sanitizer.checks.exceptions.scene import Scene, examined
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.peeking import as_text, reduced
from detsan.sanitizer.recording.variables import attributes

FILE_RULES = ("image-missing", "image-unreadable", "annotation-missing", "file-missing")

_ANNOTATIONS = (".txt", ".xml", ".json", ".csv", ".mat")
_OF_ANNOTATIONS = re.compile(r"annot|label|instances|coco", re.IGNORECASE)
_NOT_FOUND = re.compile(r"no such file|not found|not exist|n't exist", re.IGNORECASE)
_QUOTED = re.compile(r"No such file or directory: '(.+)'")
_GAVE_NONE = re.compile(r"NoneType|\.empty\(\)")
_WRITING = re.compile(r"[wax][bt+]{0,2}")
_LIKE_A_FILE = re.compile(r"[^/\\]\.[A-Za-z]\w{1,4}\s*$")
_NO_SAMPLES = "num_samples=0"
_TESTS = ("exists", "isfile", "is_file", "isdir", "is_dir")
_MAX_PATH = 1024
_WHY = "The script needs this file, and cannot go on without it."
_HELP = "Correct the path, or restore the file."
_NO_LABELS = (
    "Correct the path, or restore the file. If this image has no objects, give it an empty "
    "annotation."
)


def missing_file(
    error: BaseException,
    scene: Scene,
    frames: list[FailedFrame],
    opened: Sequence[str] | None,
) -> Finding | None:
    """Return the finding if a file is missing.

    `opened` has the images that the failing sample has asked for, and is None outside a dataset.
    """
    if not frames or frames[0].frame.f_globals.get("__name__") == "subprocess":
        return None  # a program is looked for on the PATH
    ours = examined(frames)
    folders = [
        os.path.dirname(f.frame.f_code.co_filename) for f in ours if stacks.is_users(f.frame)
    ]
    is_loading = opened is not None
    if path := next(filter(_is_absent, _refused_paths(error, scene, ours)), None):
        if any(_is_writing(frame) for frame in frames[:2]):
            return _missing_folder(path)
        is_named = isinstance(error, OSError) or path in scene.message
        what = f"{path} does not exist"
        return _finding(what, path, folders, is_loading, "proven" if is_named else "likely")
    is_none = any(value.kind == "none" for value in scene.used.values())
    if not (_GAVE_NONE.search(scene.message) or (is_none and "AssertionError" in scene.kinds)):
        return None
    if path := next(filter(_is_absent, [*(opened or ()), *_paths_held(ours, is_loading)]), None):
        what = f"a value is None because {path} does not exist"
        return _finding(what, path, folders, is_loading, "likely")
    return None


def _refused_paths(error: BaseException, scene: Scene, frames: list[FailedFrame]) -> Iterator[str]:
    """Yield the paths that the exception may be about, the surest first."""
    for each in (error, error.__cause__):
        if isinstance(each, FileNotFoundError) and (name := as_text(each.filename)):
            yield name
            return
    yield from _QUOTED.findall(scene.message)
    if _NO_SAMPLES in scene.message:
        yield from _paths_of_datasets(frames)
    calls = (n.attr for f in frames[:1] for n in f.nodes if isinstance(n, ast.Attribute))
    is_tested = any(name in _TESTS for name in calls)
    if is_tested or isinstance(error, FileNotFoundError) or _NOT_FOUND.search(scene.message):
        for frame in frames:
            parts = (value for n, value in frame.operands if not isinstance(n, ast.Constant))
            texts = [text for text in map(as_text, parts) if text and text != scene.message]
            paths = (text for text in texts if "/" in text or _LIKE_A_FILE.search(text))
            named = (path for path in paths if is_tested or path in scene.message)
            yield from sorted(named, key=len, reverse=True)[:1]


def _paths_of_datasets(frames: list[FailedFrame]) -> Iterator[str]:
    """Yield the folders that a dataset keeps. Listing one that is absent gives it no samples."""
    operands = (value for frame in frames for _, value in frame.operands)
    for dataset in (value for value in operands if issubclass(type(value), Dataset)):
        texts = filter(None, map(as_text, attributes(dataset).values()))
        yield from (text for text in texts if re.search(r"[/\\]", text) and "*" not in text)


def _paths_held(frames: list[FailedFrame], is_loading: bool) -> Iterator[str]:
    """Yield the variables that are whole paths. A bare name may have been joined to a folder.

    Outside a dataset only images count: a script has many paths that it has yet to write.
    """
    for frame in frames:
        texts = (as_text(reduced(value)) for value in frame.variables.values())
        files = [text for text in texts if text and _LIKE_A_FILE.search(text)]
        for path in files:
            is_part = any(other != path and other.endswith(path) for other in files)
            if re.search(r"[/\\]", path) and not is_part and (is_loading or is_image_path(path)):
                yield path


def _is_absent(path: str) -> bool:
    is_path = len(path) <= _MAX_PATH and "\0" not in path and "://" not in path
    return is_path and not os.path.exists(path)


def _is_writing(frame: FailedFrame) -> bool:
    return any(type(v) is str and _WRITING.fullmatch(v) for _, v in frame.operands)


def _missing_folder(path: str) -> Finding | None:
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(folder):
        return None
    return Finding(
        "file-missing",
        f"{path} cannot be written, because the folder {folder} does not exist",
        why="Opening a file for writing does not create its folder.",
        help="Create the folder first, with os.makedirs(folder, exist_ok=True).",
    )


def _finding(
    what: str, path: str, folders: list[str], is_loading: bool, certainty: Certainty
) -> Finding:
    resolved, match = os.path.abspath(path), find_meant(path, folders)
    rule = _rule_for(path.strip(), is_loading)
    notes = [f"From the working folder, that is {resolved}."] * (not os.path.isabs(path))
    if os.path.islink(path):
        notes.append(f"It is a link to {os.readlink(path)}, which does not exist.")
    if match:
        notes.append(f"{match.path} exists, {match.difference}.")
    elif not os.path.isdir(folder := os.path.dirname(resolved)):
        notes.append(f"The folder {folder} does not exist either.")
    is_label_file = rule == "annotation-missing" and is_loading
    return Finding(
        "path-not-portable" if match and match.is_of_the_system else rule,
        what,
        "error",
        certainty,
        why=_WHY,
        help=match.help if match else _NO_LABELS if is_label_file else _HELP,
        notes=tuple(notes),
        evidence={"path": path, "resolved": resolved, "similar": match and match.path},
    )


def _rule_for(path: str, is_loading: bool) -> str:
    if is_image_path(path) and (is_loading or not path.endswith((".npy", ".npz"))):
        return "image-missing"
    is_annotation = path.lower().endswith(".xml") or is_loading or _OF_ANNOTATIONS.search(path)
    if is_annotation and path.lower().endswith(_ANNOTATIONS):
        return "annotation-missing"
    return "file-missing"
