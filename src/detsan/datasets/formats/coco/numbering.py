"""Gives the classes of a dataset's COCO files one numbering."""

from collections.abc import Iterator, Mapping
from itertools import count
from unicodedata import normalize

from detsan.datasets.formats.coco.document import CocoDocument
from detsan.datasets.formats.coco.records import Broken, Id, spellings
from detsan.datasets.formats.reading.builder import Builder
from detsan.datasets.text import normalize_class_name


class Numbering:
    """Maps each file's category ids to shared ids. If files disagree, classes match by name."""

    def __init__(self, builder: Builder, documents: Mapping[str, CocoDocument]) -> None:
        self._builder = builder
        self.names: dict[int, str] = {}
        self.category_of = {file: self._add(file, document) for file, document in documents.items()}

    def _add(self, file: str, document: CocoDocument) -> dict[Id | None, int]:
        earlier = {name: category for category, name in self.names.items()}
        category_of: dict[Id | None, int] = {}
        for identifier, name in self._declared(file, document):
            if identifier in category_of:
                if self.names[category_of[identifier]] != name:
                    message = f"two categories have the id {identifier}"
                    self._builder.report("id-duplicate", message, file, record=f"category {name}")
                continue
            written = next(
                (n for n in spellings(identifier) if isinstance(n, int) and n >= 0), None
            )
            if written is not None and (self.names.get(written) == name or not document.categories):
                category = written
            elif name in earlier:
                category = earlier[name]
            elif written is not None and written not in self.names:
                category = written
            else:
                category = next(n for n in count(1) if n not in self.names)
            if (
                written is not None
                and self.names.get(written, name) != name
                and category != written
            ):
                self._report_clash(file, written, name)
            self.names.setdefault(category, name)
            category_of |= dict.fromkeys(spellings(identifier), category)
        return category_of

    def _declared(self, file: str, document: CocoDocument) -> Iterator[tuple[Id, str]]:
        if not document.categories:
            message = "there are no categories, so classes are known only by their ids"
            self._builder.report_compatibility(
                "annotation-missing", message, file, help="Add a categories list."
            )
            used = document.annotations.category_ids.distinct
            yield from ((i, str(i)) for i in sorted(used, key=str) if i is not None)
        for position, category in enumerate(document.categories):
            if isinstance(category, Broken):
                record = f"categories[{position}]"
                self._builder.report_syntax(category.cause, category.message, file, record=record)
            else:
                name = str(category.id if category.name is None else category.name)
                yield category.id, normalize("NFC", name)

    def _report_clash(self, file: str, category: int, name: str) -> None:
        if normalize_class_name(name) == normalize_class_name(self.names[category]):
            return  # class-name-variant reports this
        self._builder.report(
            "id-duplicate",
            f"category {category} is {name!r} here, but {self.names[category]!r} in another file",
            file,
            severity="warning",
            why="detsan matches classes by name. A loader that matches by id confuses the two.",
            help="Give every file the same list of categories.",
        )
