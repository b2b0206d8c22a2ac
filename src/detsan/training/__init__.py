"""Training a detector under Lightning, and using what it leaves in its run folder.

`guarded` is the whole of a run. `selection` says what is trained on, and `presets` turns that and
the `options` into `settings`. `fitting` joins the `batching` and the `module`, while the
`supervisor` saves the `state` and decides when to stop.
"""
