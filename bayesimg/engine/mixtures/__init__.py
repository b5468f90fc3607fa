"""Mixture models, and spatial priors on their class labels."""
