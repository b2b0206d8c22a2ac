"""Finds a font that can draw a class name. Pillow's own font has only basic Latin letters."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache

from PIL import ImageFont, features

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Files that Linux, macOS and Windows install. Pillow searches the font folders for them.
_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "FreeSerif.ttf", "unifont.otf"),
    "Arial Unicode.ttf",
    *("arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "Nirmala.ttc", "LeelawUI.ttf"),
)
_NO_CHARACTER = "\U0010ffff"  # every font draws its sign for a missing character


@lru_cache(maxsize=4096)
def legible(text: str, size: int) -> tuple[str, Font]:
    """Return the text and its font. If no installed font has it, spell it in Latin letters."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if text.isascii():
        return text, _default_font(size)
    if features.check("raqm") or not _needs_shaping(text):
        for font in _installed_fonts(text):
            missing = bytes(font.getmask(_NO_CHARACTER))
            if all(bytes(font.getmask(letter)) != missing for letter in text.replace(" ", "")):
                return text, _resized(font, size)
    from anyascii import anyascii

    return anyascii(text) or ascii(text), _default_font(size)


def _needs_shaping(text: str) -> bool:
    """Without Raqm, Pillow would draw such text backwards, or with its marks out of place."""
    return any(
        unicodedata.bidirectional(letter) in ("R", "AL") or unicodedata.category(letter)[0] == "M"
        for letter in text
    )


def _installed_fonts(text: str) -> Iterator[ImageFont.FreeTypeFont]:
    # A character's name starts with its script, and Noto has a file for each script.
    scripts = sorted({unicodedata.name(letter, "").partition(" ")[0].title() for letter in text})
    files = (*_FONT_FILES, *(f"NotoSans{script}-Regular.ttf" for script in scripts))
    return filter(None, map(_installed_font, files))


@cache
def _installed_font(file: str) -> ImageFont.FreeTypeFont | None:
    with suppress(OSError):
        return ImageFont.truetype(file, 16)
    return None


@cache
def _resized(font: ImageFont.FreeTypeFont, size: int) -> Font:
    return font.font_variant(size=size)


@cache
def _default_font(size: int) -> Font:
    return ImageFont.load_default(size)
