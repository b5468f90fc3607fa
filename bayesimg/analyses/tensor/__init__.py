"""Diffusion tensors. The entry point is `fit_tensors`."""

from bayesimg.analyses.tensor.pipeline import TensorFit, fit_tensors

__all__ = ["TensorFit", "fit_tensors"]
