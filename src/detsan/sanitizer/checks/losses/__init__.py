"""Loss terms that give no gradient, or that compare the wrong shapes."""
