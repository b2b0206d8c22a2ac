"""Findings, which every part of detsan returns, and how they are filtered and printed.

This package imports only the standard library, since the sanitizer loads it in users' processes.
"""

from detsan.findings.finding import Certainty, Finding, Location, Report, Sample, merge_repeat
from detsan.findings.policy import Policy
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
