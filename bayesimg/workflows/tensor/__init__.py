"""The workflow of `bayesimg-tensor`."""
