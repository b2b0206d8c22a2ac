"""The split of a run: storing it, finding its images again, and keeping to it."""
