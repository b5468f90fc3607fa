"""Gradient tables, and their checks against the signal, for every diffusion analysis."""
