"""One self-contained page that shows how a run went."""

from detsan.training.results.page import write_results

__all__ = ["write_results"]
