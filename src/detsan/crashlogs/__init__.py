"""Explaining crash logs: clean up the lines, scan them once, and rank the causes of the failure."""

from detsan.crashlogs.diagnosis import diagnose
from detsan.crashlogs.lines import read_lines
from detsan.crashlogs.scan import Scan

__all__ = ["Scan", "diagnose", "read_lines"]
