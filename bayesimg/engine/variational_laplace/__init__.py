"""Variational Laplace for a single model with many parameters."""
