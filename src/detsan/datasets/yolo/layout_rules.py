"""Finds the images and labels of a data.yaml that detsan finds, but Ultralytics does not."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from detsan.datasets import text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, as_posix, folder_of
from detsan.datasets.yolo.config import Config
from detsan.datasets.yolo.ultralytics import label_path
from detsan.findings import Finding, Location, Severity, counted


def check_layout(
    builder: Builder, config: Config, places: Sequence[tuple[str, str]], pairs: Mapping[str, str]
) -> Iterator[Finding]:
    """`places` are the config's folders and lists, by split. `pairs` maps images to labels."""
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
    folder, name = os.path.split(builder.root / file)
    advice = (
        f"Start each path with ./ and give it from the folder of {name}, with nothing around it."
    )
    images = Listing(builder.root, [image.file for image in builder.images])
    for line, written in enumerate(text.read_text(builder.root / file).rstrip().split("\n"), 1):
        is_padded, is_anchored = written != written.strip().strip('"'), written.startswith("./")
        if not is_padded and (os.path.isabs(written) or "\\" in written or ":" in written):
            continue  # `Builder.check_paths` judges these
        if is_anchored and os.path.exists(os.path.join(folder, written)):
            continue
        if not any(
            os.path.exists(builder.root / image) for image in images.named(as_posix(written))
        ):
            continue  # it is reported as missing
        entry, severity = text.quoted(written), cast(Severity, "warning")
        if is_padded:
            message = f"{entry} has spaces or quotes around it, so Ultralytics skips it"
        elif is_anchored:
            message = f"{entry} does not exist as written, so Ultralytics skips it"
        elif written.startswith("images/") and "/images/" not in written:
            message = f"{entry} has no /images/ to replace, so Ultralytics finds no labels for it"
        else:
            message, severity = f"Ultralytics looks for {entry} in its working folder", "note"
        place = Location(os.path.join(folder, name), line)
        yield Finding("path-not-portable", message, severity, help=advice, location=place)
        return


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
