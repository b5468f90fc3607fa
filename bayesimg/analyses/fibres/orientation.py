"""Summaries of fibre draws: fractions [draw, fibre, voxel], axes [draw, fibre, xyz, voxel]."""

import itertools

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.engine.sampler.convergence import estimate_effective_sample_size

RELABELLING_ITERATIONS = 3
_UPPER_TRIANGLE = np.triu_indices(3)


def _compute_outer_products(axes: Floats) -> Floats:
    """Return the six entries of vv', scaled so that dot products equal Frobenius products."""
    i, j = _UPPER_TRIANGLE
    return (
        axes[..., i, :]
        * axes[..., j, :]
        * np.where(i == j, 1, np.sqrt(2)).astype(axes.dtype)[:, None]
    )


def match_fibre_labels(fractions: Floats, axes: Floats) -> Integers:
    """Return, for each draw, which of its fibres is the voxel's first, second and third.

    Each draw is matched to the mean of f vv' under the current assignment, as in k-means. The
    fibres are then ranked by mean fraction.
    """
    fibre_count = fractions.shape[1]
    permutations = np.array(list(itertools.permutations(range(fibre_count))))
    # [permutation, fibre, label]: 1 where the permutation gives the fibre that label
    indicators = np.eye(fibre_count, dtype=axes.dtype)[permutations].swapaxes(1, 2)
    tensors = fractions[:, :, None] * _compute_outer_products(axes)
    reference = tensors[-1]
    for iteration in range(1, RELABELLING_ITERATIONS + 1):
        similarity = np.einsum("dfev,lev->fldv", tensors, reference)
        best = np.tensordot(indicators, similarity).argmax(axis=0)
        if iteration < RELABELLING_ITERATIONS:
            assignment = indicators.transpose(1, 2, 0).take(best, axis=2)
            reference = np.einsum("fldv,dfev->lev", assignment, tensors)
    order = permutations.T.take(best, axis=1).swapaxes(0, 1)
    ranks = np.argsort(-np.take_along_axis(fractions, order, 1).mean(axis=0), axis=0, kind="stable")
    return np.take_along_axis(order, ranks[None], 1)


def compute_mean_axes(axes: Floats, is_present: Mask) -> tuple[Floats, Floats]:
    """Return each fibre's mean axis and dispersion, over the draws in which it is present.

    Dispersion is 1 minus the largest eigenvalue of the mean of vv'. A fibre that is absent from all
    draws has a zero axis, and the dispersion of a uniform distribution.
    """
    draw_counts = is_present.sum(axis=0)
    present_axes = (axes * is_present[:, :, None]).transpose(1, 3, 2, 0)
    eigenvalues, eigenvectors = np.linalg.eigh(present_axes @ present_axes.swapaxes(2, 3))
    dyads = eigenvectors[..., 2].swapaxes(1, 2)
    dyads *= np.where(dyads[:, 2:] < 0, -1, 1) * (draw_counts[:, None] > 0)
    return dyads, np.where(
        draw_counts > 0, np.maximum(1 - eigenvalues[..., 2] / np.maximum(draw_counts, 1), 0), 2 / 3
    )


def compute_cone_angles(cosines: Floats, is_present: Mask) -> Floats:
    """Return the angle in degrees within which a further draw would fall with probability 0.95.

    The k-th of n independent draws exceeds a further one with probability k / (n + 1). For a chain,
    n is the effective sample size. The angle is 90 if the fibre is present in under ten draws.
    """
    draw_counts = is_present.sum(axis=0)
    angles = np.where(is_present, np.degrees(np.arccos(np.minimum(np.abs(cosines), 1))), 90)
    mean_angles = np.sum(angles * is_present, axis=0) / np.maximum(draw_counts, 1)
    efficiency = estimate_effective_sample_size(np.where(is_present, angles, mean_angles)) / len(
        angles
    )
    angles = np.sort(angles, axis=0)
    position = np.clip(0.95 * (draw_counts + 1 / efficiency) - 1, 0, np.maximum(draw_counts - 1, 0))
    below, above = (
        np.take_along_axis(angles, round_position(position).astype(int)[None], 0)[0]
        for round_position in (np.floor, np.ceil)
    )
    return np.where(draw_counts >= 10, below + position % 1 * (above - below), 90)


def convert_to_angles(axes: Floats) -> tuple[Floats, Floats]:
    """Return the polar angle from +z, and the azimuth from +x."""
    x, y, z = np.moveaxis(axes, -2, 0)
    return np.arctan2(np.sqrt(x * x + y * y), z), np.arctan2(y, x)
