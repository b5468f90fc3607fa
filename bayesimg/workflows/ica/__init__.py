"""Probabilistic independent component analysis."""
