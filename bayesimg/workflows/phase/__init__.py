"""The workflow of `bayesimg-phase`."""
