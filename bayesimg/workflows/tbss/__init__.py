"""The workflows of `bayesimg-tbss`."""
