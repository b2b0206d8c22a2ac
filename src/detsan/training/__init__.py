"""Training a detector under Lightning, and using the run folder that it writes.

`train`, `evaluate`, `prediction` and `exporting` are the entry points. `presets` turns the user's
`options` and the `data` into `settings`, and `loop` trains with them. `storage` writes the run
folder, and `results` its page.
"""
