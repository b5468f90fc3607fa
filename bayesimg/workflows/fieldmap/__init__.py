"""The workflow of `bayesimg-fieldmap`."""
