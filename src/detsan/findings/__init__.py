"""Findings: what every part of detsan yields, and how they are chosen and shown.

This package imports only the standard library, since the sanitizer brings it into users' processes.
"""

from detsan.findings.finding import Certainty, Finding, Location, Sample, merge_repeat
from detsan.findings.policy import Policy
from detsan.findings.report import Report
from detsan.findings.rules import RULES, Rule, Severity, find_rule
from detsan.findings.wording import counted

__all__ = [
    "RULES",
    "Certainty",
    "Finding",
    "Location",
    "Policy",
    "Report",
    "Rule",
    "Sample",
    "Severity",
    "counted",
    "find_rule",
    "merge_repeat",
]
