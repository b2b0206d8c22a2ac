"""Filling the HTML templates of pages and notebooks."""

from functools import cache
from typing import Any

import jinja2

from detsan.findings.wording import counted


def render(template: str, **content: Any) -> str:
    """Fill a template, named by its path inside detsan. All content is escaped."""
    return _environment().get_template(template).render(content)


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
