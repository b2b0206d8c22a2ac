"""The rules, checks and adapters that other packages add through entry points."""

from functools import cache
from typing import Any, Literal

Kind = Literal["rules", "checks", "adapters"]

# A broken plugin must not end the user's run, so it is skipped, and listed here.
failures: list[str] = []


@cache
def load_plugins(kind: Kind) -> tuple[Any, ...]:
    """The objects in the entry point group `detsan.KIND`, in the order of their names."""
    from importlib.metadata import entry_points  # slow to import

    plugins = []
    for entry in sorted(entry_points(group=f"detsan.{kind}"), key=lambda entry: entry.name):
        try:
            plugins.append(entry.load())
        except Exception as error:
            failures.append(f"the plugin {entry.value}, which failed to load ({error!r})")
    return tuple(plugins)
