"""A fast test that skips the lines that contain none of many phrases."""

from collections import defaultdict
from collections.abc import Iterable

_LETTERS = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))


class PhraseFilter:
    """Accepts every line that contains a phrase, and a few that do not.

    Each phrase is indexed by one of its words, so a line costs one lookup per word, however many
    phrases there are. An `ending`, such as the Error of KeyError, is searched for in every line.
    """

    def __init__(self, phrases: Iterable[str], endings: Iterable[str]) -> None:
        self._endings = tuple(endings)
        self._phrases: dict[bytes, set[bytes]] = defaultdict(set)
        for phrase in phrases:
            if any(ending in phrase for ending in self._endings):
                continue
            words = _words(phrase)
            # The first and last words may be parts of longer ones, or touch a progress bar.
            whole = words[1:-1] if len(words) > 2 else words[-1:]
            self._phrases[max(whole, key=len)].add(b" ".join(words))
        self._keys = frozenset(self._phrases)

    def may_match(self, text: str) -> bool:
        for ending in self._endings:
            if ending in text:
                return True
        words = _words(text)
        if keys := self._keys.intersection(words):
            spaced = b" ".join(words)
            return any(phrase in spaced for key in keys for phrase in self._phrases[key])
        return False


def _words(text: str) -> list[bytes]:
    return text.encode("ascii", "replace").translate(_LETTERS).split()
