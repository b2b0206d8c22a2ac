"""Cards, and writing a page. `macros.html` lays the cards out."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings import Finding, counted

if TYPE_CHECKING:  # a page without pictures needs no NumPy
    from detsan.pages.elements import Elements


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


def write_template(path: Path, template: str, **content: Any) -> None:
    """Fill a template, named by its path inside detsan, and write it. All content is escaped."""
    page = _environment().get_template(template).render(content, nonce=secrets.token_hex(8))
    try:
        write_atomically(path, page)
    except OSError as error:
        raise DetsanError(f"cannot write the page to {path}: {error.strerror}") from error


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detsan", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # folding constants takes longer than it saves
    )
    environment.filters["counted"] = counted
    return environment
