"""Tract-based spatial statistics: a study template, its skeleton, and projection onto it."""
