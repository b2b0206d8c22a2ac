"""Training a detector under Lightning, and using the run folder that it writes.

`train`, `evaluate`, `prediction` and `exporting` are the entry points. `presets` turns the user's
`options` and the `data` into `settings`, and `loop` trains with them. `checkpoints` and
`run_folder` hold its files, and `results` writes its page.
"""
