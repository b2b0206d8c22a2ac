"""Pictures of samples, and what the HTML pages share."""
