"""Probabilistic tractography."""
