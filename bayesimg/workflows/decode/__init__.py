"""Multivariate Bayesian decoding."""
