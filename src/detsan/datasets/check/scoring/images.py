"""Finds the dataset's image for each predicted one, by its file name or its id."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from detsan.datasets import Dataset, text
from detsan.datasets.folders import IMAGE_SUFFIXES, as_posix, folded, stem_of
from detsan.datasets.prediction_files import PredictedImage, PredictionFile
from detsan.datasets.table import Texts
from detsan.errors import DetsanError

_SPLIT_PREFERENCE = ("val", "test", "unsplit", "train")
_MIN_SHARE_IN_SPLIT = 0.95
_MAX_FOLDERS = 8  # that are compared
_ROLE_FOLDERS = ("images", "labels")

Options = Mapping[str, list[int]]  # the image rows that fit a name or an id, by split


@dataclass(frozen=True)
class Placing:
    """One way of pairing predicted images with the dataset's."""

    rows: list[list[int]]  # for each predicted image, the rows that fit it. It should have one
    splits: list[str]  # that the predictions are for
    images: list[int]  # the rows of these splits
    by: str  # "name" or "id"

    @property
    def description(self) -> str:
        return f"the images of {' and '.join(self.splits)} by their {self.by}s"


def possible_placings(dataset: Dataset, file: PredictionFile) -> list[Placing]:
    """Return the ways that place most images, with the most likely first.

    There may be several: splits may repeat each other's names or ids, and an id may be a name.
    """
    splits = {n: dataset.splits[n].tolist() for n in _SPLIT_PREFERENCE if n in dataset.splits}
    names, ids = _Names(dataset, splits), _index(dataset.images.id, splits)
    ways = {
        "id": [names.find(e.file) if e.file else ids.get(e.id or "", {}) for e in file.images],
        "name": [names.find(each.name) for each in file.images],
    }
    if all(image.file for image in file.images):
        del ways["id"]
    found: list[tuple[int, Placing]] = []
    for by, options in ways.items():
        for split in splits:
            count = sum(split in each for each in options)
            rows = [each.get(split) or next(iter(each.values()), []) for each in options]
            if (count or not options) and all(rows != other.rows for _, other in found):
                found.append((count, _placing(dataset, rows, split, by)))
    if not found:
        raise _nothing_placed(dataset, file.images, str(file.path))
    found.sort(key=lambda each: -each[0])
    return [placing for count, placing in found if count >= found[0][0] / 2]


def _placing(dataset: Dataset, rows: list[list[int]], preferred: str, by: str) -> Placing:
    """Choose the one split that nearly all predictions are for, or else all that have some."""
    placed = list({fits[0] for fits in rows if fits})
    counts = {name: np.isin(split, placed).sum() for name, split in dataset.splits.items()}
    order = [name for name in (preferred, *_SPLIT_PREFERENCE) if name in counts]
    main = [name for name in order if counts[name] >= _MIN_SHARE_IN_SPLIT * len(placed)]
    splits = main[:1] or [name for name in counts if counts[name]]
    images = np.unique(np.concatenate([dataset.splits[name] for name in splits]))
    return Placing(rows, splits, images.tolist(), by)


def _nothing_placed(dataset: Dataset, images: Sequence[PredictedImage], path: str) -> DetsanError:
    if not (images and len(dataset.images)):
        return DetsanError(f"{path} cannot be scored, since the dataset has no images")
    return DetsanError(
        f"no image of {path} is in the dataset. Its first is {text.quoted(images[0].name)}, "
        f"and the dataset's first is {text.quoted(dataset.images.file[0])}"
    )


def _index(keys: Texts, splits: Options) -> dict[str, dict[str, list[int]]]:
    index: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for split, rows in splits.items():
        for row in rows:
            if key := keys[row]:
                index[key].setdefault(split, []).append(row)
    return index


class _Names:
    """Finds images by a name or a path, with or without its suffix and its leading zeros."""

    def __init__(self, dataset: Dataset, splits: Options) -> None:
        self._files = dataset.images.file
        self._by_stem: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for split, rows in splits.items():
            for row in rows:
                self._by_stem[stem_of(folded(self._files[row])).lstrip("0")].append((split, row))
        self._by_ending: dict[str, dict[tuple[str, ...], dict[str, list[int]]]] = {}

    def find(self, written: str) -> Options:
        """Return the images that fit best: by their name, and then by their folders."""
        path = folded(as_posix(written))
        folders, name = _parts(path.removesuffix(".txt"))
        has_suffix = name.endswith(IMAGE_SUFFIXES) or not path.endswith(".txt")
        for stem in (name, stem_of(name) if has_suffix else name):
            if name and (endings := self._endings(stem.lstrip("0"))):
                # An id that is a number has lost its leading zeros.
                spellings = () if path.isdecimal() else (name, stem)
                return next(endings[key] for key in _keys(folders, spellings) if key in endings)
        return {}

    def _endings(self, stem: str) -> Mapping[tuple[str, ...], Options]:
        """Index the images with one stem. There may be thousands, as the frames of videos."""
        if stem not in self._by_ending:
            endings = self._by_ending[stem] = defaultdict(dict)
            for split, row in self._by_stem.get(stem, ()):
                folders, name = _parts(folded(self._files[row]))
                for key in _keys(folders, {name, stem_of(name)}):
                    endings[key].setdefault(split, []).append(row)
        return self._by_ending[stem]


def _parts(path: str) -> tuple[list[str], str]:
    """Return the folders from the innermost, without those that only say what the files are."""
    name, *folders = path.split("/")[::-1]
    return [folder for folder in folders if folder not in _ROLE_FOLDERS][:_MAX_FOLDERS], name


def _keys(folders: list[str], spellings: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Yield the endings of a path, from the most exact to the one that any path has."""
    for spelling in (*spellings, ""):
        for count in range(len(folders), -1, -1):
            yield spelling, *folders[:count]
