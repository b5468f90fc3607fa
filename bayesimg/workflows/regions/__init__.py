"""The workflow of `bayesimg-regions`."""
