"""NaN and infinity in losses and gradients, traced to where they were first computed."""
