"""Synthetic data with known ground truth, for examples, benchmarks and tests."""
