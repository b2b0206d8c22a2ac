"""Small phrases that messages share."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from detsan.errors import DetsanError


def counted(count: int, noun: str) -> str:
    """A count with its noun: '1 box', '3 boxes', '1,200 images'."""
    ending = "es" if noun.endswith(("s", "x", "tch")) else "s"
    return f"{count:,} {noun}{ending if count != 1 else ''}"


def numbers(values: Iterable[float]) -> str:
    """A short list of numbers: '[12, 7.5, nan]'."""
    return "[" + ", ".join(f"{value:.6g}" for value in values) + "]"


def listed(names: Sequence[str], limit: int = 3) -> str:
    """The first names, as in a sentence: 'a and b', 'a, b, c and 4 more'."""
    shown = [*names[:limit], f"{len(names) - limit} more"] if len(names) > limit else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or "" if none is close."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise a DetsanError unless the value is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        *others, last = choices
        known = f"{', '.join(others)} or {last}"
        raise DetsanError(
            f"{name} must be {known}, not {value!r}.{suggestion(str(value), choices)}"
        )
