"""Reading crash logs: unwrap the lines, scan them once, and weigh the causes of what failed."""

from detsan.logs.diagnosis import diagnose
from detsan.logs.lines import read_lines
from detsan.logs.scan import Scan

__all__ = ["Scan", "diagnose", "read_lines"]
