"""What detectors expect of their targets, checked on entry to each."""
