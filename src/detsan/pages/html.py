"""Cards, and writing a page. `macros.html` lays the cards out."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings import Finding
from detsan.findings.templates import render

if TYPE_CHECKING:  # a page without pictures needs no NumPy
    from detsan.pages.elements import Elements

Key = TypeVar("Key")


@dataclass(frozen=True)
class Card:
    """One sample on a page.

    Its pictures stand side by side. Each comes from `raster.thumbnail` or from
    `elements.as_elements`, or is None if the image could not be read.
    """

    name: str
    pictures: Sequence["str | Elements | None"]
    caption: str = ""
    findings: Sequence[Finding] = ()
    remarks: Sequence[str] = ()  # faults that the picture shows, and that are no findings
    tooltip: str = ""  # of the name


def take_turns(groups: Iterable[Sequence[Key]]) -> list[Key]:
    """Interleave the groups, so that a common problem does not push rare ones off the page."""
    interleaved = chain.from_iterable(zip_longest(*groups))
    return list(dict.fromkeys(key for key in interleaved if key is not None))


def page_html(template: str, **content: Any) -> str:
    """Fill a template that extends `base.html`."""
    return render(template, **content, nonce=secrets.token_hex(8))


def write_template(path: Path, template: str, **content: Any) -> None:
    page = page_html(template, **content)
    try:
        write_atomically(path, page)
    except OSError as error:
        raise DetsanError(f"cannot write the page to {path}: {error.strerror}") from error
