"""Training a detector under Lightning, and using what it leaves in its run folder.

`selection` says what is trained on, and `presets` turns that into `settings`. `fitting` joins
`loading`, `module` and `evaluation`, and fills a `run_folder`, which `prediction` reads.
"""
