"""The workflows of `bayesimg-transform`."""
