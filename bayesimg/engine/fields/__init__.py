"""Gaussian spatial priors."""
