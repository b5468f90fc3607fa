"""The workflow of `bayesimg-warp`."""
