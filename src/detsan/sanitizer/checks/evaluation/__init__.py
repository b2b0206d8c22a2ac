"""Why predictions score low: what evaluators are given, and the limits on detections."""
