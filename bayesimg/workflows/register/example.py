"""Simulated input for `run_register`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.registration.linear import register_images
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import create_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.transforms import format_flirt_matrix
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.workflows.simulation_arguments import SimulationArguments

# Rotations in radians, and translations in mm.
_EPI_POSE = (0.3, -0.15, 0.2, 6.0, -9.0, 4.0)


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a T1 image, its brain and white matter, and an EPI image of the head in another pose."""
    rng, size = np.random.default_rng(options.seed), options.voxel_size or 2.0
    head, noise_sd = simulate_head(rng), options.noise or 20.0
    grid, epi_grid = (
        create_grid(each.shape, each.affine, "scanner")
        for each in (create_head_grid(size), create_head_grid(size + 1))
    )
    to_head = AffineTransform(build_affine(_EPI_POSE, build_generators(6, np.zeros(3))))
    fractions = head.compute_fractions(grid.get_voxel_centres(), size)
    t1 = head.render_image(rng, grid, "T1", noise_sd=noise_sd, bias_sd=0.05)
    epi = head.render_image(rng, epi_grid, "EPI", to_head, noise_sd=noise_sd, bias_sd=0.15)
    outputs.add_image("T1", t1, grid)
    outputs.add_image("T1_brain", t1 * (fractions[:3].sum(axis=0) > 0.5), grid)
    outputs.add_image("wmseg", fractions[2] > 0.5, grid)
    outputs.add_image("epi", epi, epi_grid)
    matrix = to_head.invert().to_fsl(epi_grid, grid)
    outputs.add_text("truth/epi_to_T1.mat", format_flirt_matrix(matrix))
    names = {"in_": "epi", "ref": "T1", "omat": "epi_to_T1.mat", "out": "epi_in_T1"}
    return {key: directory / name for key, name in names.items()} | {"dof": 6}


def warm_up(runner: Runner) -> None:
    """Compile the blockwise regression and the interpolation."""
    rng, grid = np.random.default_rng(0), create_head_grid(6.0)
    image = simulate_head(rng).render_image(rng, grid)
    register_images(image, grid, image, grid, dof=6, search=False)
    compile_kernels("nearest", "linear", "cubic", "sinc")
