"""What the formats of labelling tools share: shapes with class names, drawn on named images.

A reader parses each of its files into `Sheet`s, and `build_dataset` does the rest.
"""

from detsan.datasets.formats.drawn.build import build_dataset, parse_files
from detsan.datasets.formats.drawn.sheets import Place, Sheet

__all__ = ["Place", "Sheet", "build_dataset", "parse_files"]
