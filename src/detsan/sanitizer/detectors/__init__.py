"""The contract of torchvision's detectors, checked on entry to each."""
