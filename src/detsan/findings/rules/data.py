"""Rules about what the loader hands to the model, over a whole pass."""

from detsan.findings.rules.rule import Rule

RULES: tuple[Rule, ...] = ()
