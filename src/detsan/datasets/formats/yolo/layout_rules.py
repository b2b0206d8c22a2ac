"""Finds the images and labels of a data.yaml that detsan finds, but Ultralytics does not."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from detsan.datasets import text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, as_posix, folder_of
from detsan.datasets.formats.yolo.config import Config
from detsan.datasets.formats.yolo.ultralytics import label_path
from detsan.findings import Finding, Location, Severity, counted


def check_layout(
    builder: Builder, config: Config, places: Sequence[tuple[str, str]], pairs: Mapping[str, str]
) -> Iterator[Finding]:
    """Check the config's folders and lists, given by split, and each image's label file."""
    folders = {place: split for split, place in places if os.path.isdir(builder.root / place)}
    for folder, split in folders.items():
        prefix = "" if folder == "." else f"{folder}/"
        if split != "test" and not any(image.file.startswith(prefix) for image in builder.images):
            yield Finding(
                "dataset-config",
                f"the {split} images should be in {folder}, which has none",
                help="Put the images there, or correct the path.",
                location=Location(str(config.path)),
            )
    for file in dict.fromkeys(place for _, place in places if place in builder.lists):
        yield from _check_list(builder, file)
    if places:
        yield from _check_label_places(builder, pairs, list(folders))


def _check_label_places(
    builder: Builder, pairs: Mapping[str, str], folders: Sequence[str]
) -> Iterator[Finding]:
    """Yield a finding for each folder with label files that Ultralytics does not read."""
    root = _real(builder.root)
    # Ultralytics resolves the links in a split's folder before it looks for the labels.
    real = {f"{folder}/": f"{_real(builder.root / folder)}/" for folder in folders}
    links = {folder: to for folder, to in real.items() if not _is_same_text(root, folder, to)}
    missed: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    for image, entry in enumerate(builder.images):
        if not (file := pairs.get(entry.file)):
            continue
        link = next(filter(entry.file.startswith, links), "")
        seen = links[link] + entry.file[len(link) :] if link else posixpath.join(root, entry.file)
        expected, actual = label_path(seen), posixpath.join(root, file)
        if expected != actual and os.path.exists(seen) and not _is_same_file(expected, actual):
            missed[folder_of(file)].append((image, expected.removeprefix(f"{root}/"), link))
    for of_folder in missed.values():
        image, expected, link = of_folder[0]
        file = pairs[builder.images[image].file]
        yield Finding(
            "annotation-unreachable",
            f"Ultralytics does not find {counted(len(of_folder), 'label file')}: "
            f"it looks for {expected}, not {file}",
            help=_advice(builder.images[image].file, expected, link),
            location=Location(str(builder.root / file)),
            samples=tuple(builder.sample(image) for image, _, _ in of_folder),
        )


def _check_list(builder: Builder, file: str) -> Iterator[Finding]:
    """Report the first entry of a list that does not lead Ultralytics to its image and labels."""
    path, images = builder.root / file, Listing(builder.root, [i.file for i in builder.images])
    for line, written in enumerate(text.read_text(path).rstrip().split("\n"), 1):
        if not (problem := _entry_problem(written, path.parent)):
            continue
        named = images.named(as_posix(written))
        if any(os.path.exists(builder.root / image) for image in named):  # or it is image-missing
            yield Finding(
                "path-not-portable",
                f"{text.quoted(written)} {problem[1]}",
                problem[0],
                help=f"Write only ./ and the path from the folder of {path.name} on each line.",
                location=Location(str(path), line),
            )
            return


def _entry_problem(written: str, folder: Path) -> tuple[Severity, str] | None:
    if written != written.strip().strip('"'):
        return "warning", "has spaces or quotes around it, so Ultralytics skips it"
    if os.path.isabs(written) or "\\" in written or ":" in written:
        return None  # `Builder.check_paths` judges these
    if written.startswith("./"):
        exists = os.path.exists(os.path.join(folder, written))
        return None if exists else ("warning", "does not exist as written, so Ultralytics skips it")
    if written.startswith("images/") and "/images/" not in written:
        return "warning", "has no /images/ to replace, so Ultralytics finds no labels for it"
    return "note", "is found by Ultralytics only if it starts from the working folder"


def _advice(image: str, expected: str, link: str) -> str:
    move = f"move the file to {expected}, and the others in the same way."
    if link:
        first = f"Ultralytics follows the link in {link} before it looks for labels."
        return f"{first} Use a real folder with a link for each image, or {move}"
    if "/images/" not in f"/{image}":
        return f"Call the two folders images and labels, and update the config. Or {move}"
    return move[0].upper() + move[1:]


def _real(path: Path) -> str:
    return Path(os.path.realpath(path)).as_posix()


def _is_same_text(root: str, folder: str, real: str) -> bool:
    return posixpath.normpath(posixpath.join(root, folder)) == posixpath.normpath(real)


def _is_same_file(one: str, other: str) -> bool:
    """Links and file systems that ignore case give one file several names."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
