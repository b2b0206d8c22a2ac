"""The page of `detsan run --html`."""
