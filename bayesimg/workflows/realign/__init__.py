"""The workflow of `bayesimg-realign`."""
