"""The workflow of `bayesimg-unwarp`."""
