"""The images that `run_track` averages over its tract, and the files and plots of the averages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.analyses.track.job import TrackingJob
from bayesimg.analyses.track.profiles import NODE_COUNT, TractPoints
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.logs import get_logger
from bayesimg.report.contents import Plot, PlotSeries, SummaryRow
from bayesimg.workflows.arguments import ImageSource

log = get_logger(__name__)

PROFILE_FILES = ("tract_means.tsv", "tract_profile.tsv")
_STATISTIC_NAMES = ("mean", "sd", "se")


@dataclass(frozen=True, eq=False)
class SampledImage:
    """An image's values in radiological order, on the grid of the seeds or of the fibres."""

    label: str
    values: Floats
    is_in_seed_space: bool

    def sample_points(self, job: TrackingJob, points: Floats) -> Floats:
        """Return the nearest voxel's value, or NaN, at world `points` of seed space."""
        indices = apply_affine(np.linalg.inv(job.space.radiological_affine), points)
        if not self.is_in_seed_space and len(points):
            indices = job.to_diffusion.map_points(indices)
        nearest = np.rint(indices).astype(int)
        clipped = np.clip(nearest, 0, np.array(self.values.shape) - 1)
        return np.where((nearest == clipped).all(axis=1), self.values[*clipped.T], np.nan)


def read_sampled_images(
    sources: Sequence[ImageSource], seed_reference: Image, brain_mask: Image
) -> dict[str, SampledImage]:
    """Read the images by the stems of their files. The Nth is "imageN" if it has no file."""
    images: dict[str, SampledImage] = {}
    for number, source in enumerate(sources, 1):
        image = open_image(source, "`sample`")
        is_in_seed_space = seed_reference.grid.matches(image.grid)
        if not (is_in_seed_space or brain_mask.grid.matches(image.grid)):
            raise InputError(
                f"{image.label}: expected the grid of the seeds or of the fibre samples, "
                f"{brain_mask.grid}; found {image.grid}"
            )
        name = strip_image_extension(image.path.name) if image.path else f"image{number}"
        if name in images:
            raise InputError(f"`sample`: two images are named {name}: rename one")
        values = image.grid.flip_array(image.read_volume())
        images[name] = SampledImage(image.label, values, is_in_seed_space)
    return images


def add_profiles(
    outputs: OutputCollection,
    images: dict[str, SampledImage],
    job: TrackingJob,
    streamlines: list[Floats],
) -> dict[str, dict[str, Any]]:
    """Add the tables of the tract's means and profile, and return their columns."""
    tract = TractPoints.from_streamlines(streamlines)
    means: dict[str, Any] = {"image": list(images)} | {name: [] for name in _STATISTIC_NAMES}
    profile: dict[str, Any] = {
        "node": np.arange(1, NODE_COUNT + 1),
        "distance": tract.compute_distances(),
        **dict(zip("xyz", tract.centre.T, strict=True)),
        "streamlines": tract.count_streamlines(),
    }
    for name, image in images.items():
        values = image.sample_points(job, tract.points)
        if not (is_finite := np.isfinite(values)).all():
            log.warning(
                "%s has no finite value at %.2g%% of the tract's points, which are excluded",
                *(image.label, 100 * (1 - is_finite.mean())),
            )
        overall, by_node = tract.average_values(values)
        for statistic in _STATISTIC_NAMES:
            means[statistic].append(float(getattr(overall, statistic)))
            profile[f"{name}_{statistic}"] = getattr(by_node, statistic)
    for file_name, columns in zip(PROFILE_FILES, (means, profile), strict=True):
        outputs.add_text(outputs.prefix + file_name, format_table(columns))
    return {"tract_means": means, "tract_profile": profile}


def summarise_profiles(
    means: dict[str, Any], profile: dict[str, Any]
) -> tuple[list[SummaryRow], list[Plot]]:
    """Return the report's row and plot for each image."""
    findings, plots, distances = [], [], profile["distance"]
    for name, overall_mean in zip(means["image"], means["mean"], strict=True):
        findings.append(SummaryRow(f"Mean of {name} over the tract", f"{overall_mean:.4g}"))
        mean, sd = profile[f"{name}_mean"], profile[f"{name}_sd"]
        outline = np.r_[distances, distances[::-1]], np.r_[mean - sd, (mean + sd)[::-1]]
        lines = [
            PlotSeries.from_arrays(*outline, "± SD", "band"),
            PlotSeries.from_arrays(distances, mean, "mean"),
        ]
        plots.append(Plot(f"Profile of {name}", "distance along the tract, mm", name, lines))
    return findings, plots
