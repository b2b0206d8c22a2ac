"""Explaining crash logs: clean up the lines, scan them once, and rank the causes of the failure."""

from detsan.logs.diagnosis import diagnose
from detsan.logs.lines import read_lines
from detsan.logs.scan import Scan

__all__ = ["Scan", "diagnose", "read_lines"]
