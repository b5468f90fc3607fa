"""Nonlinear registration."""
