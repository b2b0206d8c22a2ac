"""One self-contained HTML page of a dataset's findings."""
