"""The workflow of `bayesimg-resample`."""
