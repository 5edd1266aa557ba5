"""Fonts for class names in any script, for pictures and for charts."""

from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


def fonts_for(text: str) -> list[str] | None:
    """A font file for each character, or None if no installed font has those that DejaVu lacks.

    Fonts for other scripts may have no digits or Latin letters, so they only fill the gaps.
    """
    missing = frozenset(text) - _characters_of_default_font()
    fallback = _installed_font_with(missing) if missing else DEFAULT_FONT
    if fallback is None:
        return None
    return [fallback if character in missing else DEFAULT_FONT for character in text]


def drawable_name(name: str, number: object) -> str:
    """A class's name, or its number if the name would be drawn as squares."""
    return drawable(name, f"class {number}")


def drawable(text: str, substitute: str) -> str:
    one_line = "".join(filter(str.isprintable, " ".join(text.split())))
    return one_line if fonts_for(one_line) else substitute


@cache
def _characters_of_default_font() -> frozenset[str]:
    return frozenset(map(chr, FT2Font(DEFAULT_FONT).get_charmap()))


@cache
def _installed_font_with(characters: frozenset[str]) -> str | None:
    def unusualness(path: str) -> tuple[bool, bool, int, str]:
        name = Path(path).stem.lower()
        return "serif" in name, "regular" not in name, len(name), path

    for path in sorted(font_manager.findSystemFonts(), key=unusualness):
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            continue
        is_placeholder = "lastresort" in font.family_name.lower().replace(" ", "")
        has_all = all(font.get_char_index(ord(character)) for character in characters)
        if has_all and font.scalable and not is_placeholder:
            return path
    return None
