"""Where a run executes: its ranks, its devices, and the signals that stop it."""
