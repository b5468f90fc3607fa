"""Simulated input for `run_track`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.track import Masks, Settings, track
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.bundles import SimulatedBundles, simulate_bundles
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_bundles(
    outputs: OutputCollection, options: SimulationArguments, *, corrupted: bool
) -> SimulatedBundles:
    """Add the samples of two crossing bundles in bedpostx's layout, and masks of their ends."""
    voxel_size, dispersion = options.voxel_size or 2.0, (options.noise or 30.0) / 30 * 8
    phantom = simulate_bundles(
        np.random.default_rng(options.seed), voxel_size, dispersion, lesion_radius=12.0 * corrupted
    )
    grid = create_centred_grid(phantom.mask.shape, voxel_size)
    for kind, images in zip(("th", "ph", "f"), phantom.samples, strict=True):
        for number, image in enumerate(images, 1):
            outputs.add_image(f"merged_{kind}{number}samples", image, grid)
    outputs.add_image("nodif_brain_mask", phantom.mask, grid)
    for prefix, masks in (("", phantom.endpoint_masks), ("truth/", phantom.truth)):
        for name, mask in masks.items():
            outputs.add_image(prefix + name, mask, grid)
    return phantom


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add the bundles, and their ends as lists and labels; return the arguments that track one."""
    phantom = add_bundles(outputs, options, corrupted=False)
    mask_names, grid = [*phantom.endpoint_masks], outputs.images["nodif_brain_mask"].grid
    labels = np.select([*phantom.endpoint_masks.values()], range(1, len(mask_names) + 1))
    outputs.add_image("labels", labels, grid)
    outputs.add_text(
        "labels.tsv", format_table({"index": range(1, len(mask_names) + 1), "name": mask_names})
    )
    outputs.add_image("mean_f1samples", phantom.samples[2][0].mean(axis=-1), grid)
    for file_name, names in (("regions.txt", mask_names), ("targets.txt", mask_names[1:])):
        outputs.add_text(file_name, "".join(f"{name}\n" for name in names))
    return {
        "samples": directory / "merged",
        "mask": directory / "nodif_brain_mask",
        "seed_masks": directory / "left",
        "waypoints": directory / "right",
        "loopcheck": True,
        "output_directory": "out",
    }


def warm_up(runner: Runner) -> None:
    """Compile the tracing, counting and warping kernels."""
    phantom = simulate_bundles(np.random.default_rng(0), 8.0, 8.0)
    field, ends = phantom.build_fibre_field(), phantom.endpoint_masks
    for masks in (Masks(), Masks(waypoints=[ends["right"]])):
        track(field, [ends["left"]], Settings(nsamples=10), masks, jobs=runner)
    compile_kernels("linear")
