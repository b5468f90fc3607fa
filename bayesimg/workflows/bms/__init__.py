"""Bayesian model selection."""
