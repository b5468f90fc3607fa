"""Designs, contrasts, thresholds, permutations and model evidence."""
