"""The workflows of `bayesimg-register`."""
