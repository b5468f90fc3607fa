"""Initial values for parameters whose likelihood has many local maxima."""

from dataclasses import replace

import numpy as np

from bayesimg.engine.forward_model.problem import VoxelBlock
from bayesimg.engine.methods.gauss_newton import find_modes

# In prior SDs.
_GRID_OFFSETS_SDS = np.linspace(-2.25, 2.25, 10)


def initialise_by_grid_search(block: VoxelBlock) -> VoxelBlock:
    """Initialise each `rugged` parameter at the best of a grid of points across its prior."""
    free = block.problem.free_parameters
    linear = np.array([parameter.is_marginalisable for parameter in free])[:, None]
    rare = [p for p, parameter in enumerate(free) if parameter.rare]
    for p in (p for p, parameter in enumerate(free) if parameter.rugged):
        best = block.initial_values.copy()
        best_loss = np.full(len(block.pure_error_squares), np.inf)
        for offset in _GRID_OFFSETS_SDS:
            initial = np.where(linear, 0.0, block.initial_values)
            initial[p] = block.prior_mean[p] + offset * block.prior_precision[p] ** -0.5
            # From zero amplitudes, one step solves for them and leaves the other parameters
            # unchanged.
            candidate = replace(
                block,
                initial_values=initial,
                prior_mean=np.where(linear, block.prior_mean, initial),
            )
            modes = find_modes(candidate, update_ard=False, tolerance=np.inf)
            distance = (block.prior_precision * (modes.location - block.prior_mean) ** 2).sum(
                axis=0
            )
            loss = distance / 2 - block.compute_log_likelihood(modes.residual_sum_of_squares)
            loss[(modes.location < block.prior_mean)[rare].any(axis=0)] = np.inf
            best = np.where(loss < best_loss, modes.location, best)
            best_loss = np.fmin(loss, best_loss)
        block = replace(block, initial_values=best)
    return block
