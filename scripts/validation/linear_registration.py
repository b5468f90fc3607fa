"""Rows for linear registration."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from bayesimg.analyses.registration.boundary import find_boundary, register_to_boundary
from bayesimg.analyses.registration.images import prepare_image
from bayesimg.analyses.registration.linear import register_images
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.simulation.phantom import draw_smooth_field
from validation.scores import Row

_PAIR_COUNT = 12
_POSE_SDS = np.array([0.2] * 3 + [5.0] * 3 + [0.03] * 6)


def validate_register(rng: Generator) -> Iterator[Row]:
    """Register 4 mm EPI images to a 3 mm T1, and check the intervals of the matrix's elements."""
    grid, epi_grid = create_head_grid(3), create_head_grid(4)
    head = simulate_head(rng)
    t1 = head.render_image(rng, grid, bias_sd=0.1)
    boundary = find_boundary(head.compute_fractions(grid.get_voxel_centres(), 3)[2], grid)
    for name, (dof, smooth_sd, uses_boundary) in {
        "EPI to T1, 6 parameters": (6, 0, False),
        "12 parameters": (12, 0, False),
        "smooth noise of 8%": (6, 60, False),
        "boundary-based": (6, 0, True),
    }.items():
        generators, z_scores = build_generators(dof, np.zeros(3)), []
        for _ in range(_PAIR_COUNT):
            to_head = AffineTransform(build_affine(rng.normal(0, _POSE_SDS[:dof]), generators))
            epi = head.render_image(rng, epi_grid, "EPI", to_head, bias_sd=0.15)
            epi += smooth_sd * draw_smooth_field(rng, epi.shape, 1.5) * (epi > 300)
            result = register_images(epi, epi_grid, t1, grid, dof=dof)
            if uses_boundary:
                image = prepare_image(epi, epi_grid, None, "EPI")
                result = register_to_boundary(image, boundary, result.transform)
            errors = np.linalg.inv(result.transform.matrix) - to_head.matrix
            derivatives = result.derivatives[:, :3]
            variances = np.einsum("pij,pq,qij->ij", derivatives, result.covariance, derivatives)
            z_scores.append(errors[:3] / np.sqrt(variances))
        yield Row("matrix", name, float(np.mean(np.abs(z_scores) < 1.96)))
