"""What every HTML page shares: `base.html`, `macros.html`, and how it is written."""

import secrets
from pathlib import Path
from typing import Any

import jinja2

from detsan.errors import DetsanError
from detsan.files import write_atomically
from detsan.findings import counted


def write_template(path: Path, template: str, **content: Any) -> None:
    """Fill a template, named by its path inside detsan, and write it. All content is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detsan", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["counted"] = counted
    page = environment.get_template(template).render(content, nonce=secrets.token_hex(8))
    try:
        write_atomically(path, page)
    except OSError as error:
        raise DetsanError(f"cannot write the page to {path}: {error.strerror}") from error
