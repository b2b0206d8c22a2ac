"""The training loop.

`runner` starts Lightning on the `module`. Between steps, the `supervisor` saves the `state`, and
stops the run when its `HealthMonitor` says so.
"""
