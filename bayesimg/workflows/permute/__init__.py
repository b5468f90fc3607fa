"""The workflow of `bayesimg-permute`."""
