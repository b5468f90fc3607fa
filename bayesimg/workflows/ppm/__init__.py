"""Posterior probability maps."""
