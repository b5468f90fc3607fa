"""Model order estimation for a functional run."""
