"""Simulated log evidences of subjects whose true models are known."""

import numpy as np

from bayesimg.arrays import Floats, Integers


def simulate_evidence(
    rng: np.random.Generator, frequencies: Floats, subject_count: int, separation: float
) -> tuple[Integers, Floats]:
    """Draw each subject's model from `frequencies`, [model, voxel], and then its evidences.

    Each model shifts a separate measurement by `separation` SDs, so the evidences are exact.
    Returns the model indices [subject, voxel] and the log evidences [subject, model, voxel].
    """
    model_count, voxel_count = frequencies.shape
    bounds = np.cumsum(frequencies[:-1], axis=0)
    model_indices = np.sum(rng.random((subject_count, 1, voxel_count)) > bounds, axis=1)
    measurements = rng.standard_normal((subject_count, model_count, voxel_count), np.float32)
    is_true_model = model_indices[:, None] == np.arange(model_count)[:, None]
    measurements += np.float32(separation) * is_true_model
    # An offset that is common to all models.
    offset = rng.normal(-300, 15, (subject_count, 1, voxel_count)).astype(np.float32)
    return model_indices, offset + np.float32(separation) * measurements
