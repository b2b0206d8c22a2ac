"""Collecting what a reader finds, row by row, into the table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detsan.datasets.splits import UNSPLIT
from detsan.datasets.table import NO_ID, Dataset, Format, ImageTable, ObjectTable, Texts
from detsan.findings import Finding, Location, Sample
from detsan.targets import BoxConvention


class Record(msgspec.Struct, gc=False):
    """One row of `ObjectTable`, which explains the fields."""

    image: int
    box: Sequence[float | None]
    category_id: int
    source: int
    position: int
    line: int = 0
    id: int = NO_ID
    segmentation: bytes | msgspec.Raw = b""
    crowd: bool = False
    difficult: bool = False


class ImageRecord(msgspec.Struct, gc=False):
    """One row of `ImageTable`."""

    file: str
    size_hw: tuple[float, float] = (math.nan, math.nan)
    source: int = -1
    damaged: bool = False


class Builder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[ImageRecord] = []
        self.records: list[Record] = []
        self._name = root.resolve().name
        self._sources: list[str] = []
        self._row_of_file: dict[str, int] = {}
        self._splits: dict[str, set[int]] = defaultdict(set)
        self._findings: list[Finding] = []

    def add_source(self, file: str) -> int:
        self._sources.append(file)
        return len(self._sources) - 1

    def add_image(self, file: str, split: str | None = None) -> int:
        """The image's row, which is new only the first time that the file is named."""
        row = self._row_of_file.setdefault(file, len(self.images))
        if row == len(self.images):
            self.images.append(ImageRecord(file))
        if split:
            self._splits[split].add(row)
        return row

    def declare_size(self, image: int, height: float | None, width: float | None) -> None:
        # Tools that could not open the image write a size of zero.
        if height and width and 0 < height < math.inf and 0 < width < math.inf:
            self.images[image].size_hw = (height, width)

    def report(
        self,
        rule: str,
        message: str,
        file: str,
        *,
        line: int | None = None,
        record: str | None = None,
        image: int | None = None,
        **fields: Any,
    ) -> None:
        """Keep a finding about a place in an annotation file. `fields` are those of `Finding`."""
        location = Location(str(self.root / file), line, record=record)
        samples = () if image is None else (Sample(self._name, image, self.images[image].file),)
        self._findings.append(Finding(rule, message, location=location, samples=samples, **fields))

    def finish(
        self, format: Format, convention: BoxConvention, classes: Mapping[int, str]
    ) -> Dataset:
        """The dataset, given the name of each category id."""
        category_ids = sorted(classes)
        return Dataset(
            root=self.root,
            format=format,
            convention=convention,
            class_names=tuple(classes[category] for category in category_ids),
            category_ids=tuple(category_ids),
            images=self._image_table(),
            objects=self._object_table(category_ids),
            splits={name: np.array(sorted(rows)) for name, rows in self._named_splits().items()},
            sources=Texts.of(self._sources),
            findings=tuple(self._findings),
        )

    def _named_splits(self) -> dict[str, set[int]]:
        splits = dict(self._splits)
        # trainval is the union of two splits, not a third.
        if both := splits.pop("trainval", set()) - splits.get("val", set()):
            if "train" not in splits:
                splits["train"] = both
            elif "val" not in splits and both > splits["train"]:
                splits["val"] = both - splits["train"]
        if rest := set(range(len(self.images))).difference(*splits.values()):
            splits[UNSPLIT] = rest
        return splits

    def _image_table(self) -> ImageTable:
        images = self.images
        return ImageTable(
            file=Texts.of([image.file for image in images]),
            declared_size_hw=np.array([image.size_hw for image in images], float).reshape(-1, 2),
            source=np.array([image.source for image in images], np.int32),
            damaged=np.array([image.damaged for image in images], bool),
        )

    def _object_table(self, category_ids: Sequence[int]) -> ObjectTable:
        records = self.records
        order = np.argsort([record.image for record in records], kind="stable")

        def column(name: str, dtype: type[Any]) -> Any:
            return np.fromiter(map(attrgetter(name), records), dtype, len(records))[order]

        corners = chain.from_iterable(map(attrgetter("box"), records))
        category_id = column("category_id", np.int64)
        declared = np.isin(category_id, category_ids)
        return ObjectTable(
            image=column("image", np.int64),
            boxes=np.fromiter(corners, float, 4 * len(records)).reshape(-1, 4)[order],
            label=np.where(declared, np.searchsorted(category_ids, category_id), -1),
            category_id=category_id,
            crowd=column("crowd", bool),
            difficult=column("difficult", bool),
            segmentation=Texts.pack([record.segmentation for record in records]).take(order),
            source=column("source", np.int32),
            position=column("position", np.int32),
            id=column("id", np.int64),
            line=column("line", np.int32),
        )
