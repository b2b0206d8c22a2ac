"""results.html: one self-contained page with the results of a run."""

from detsan.training.results.page import write_results

__all__ = ["write_results"]
