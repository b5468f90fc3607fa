"""Open functional runs, and the reading and reporting that `run_hrf` and `run_prf` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesimg.analyses.missing_volumes import screen_run
from bayesimg.analyses.scaling import scale_to_percent
from bayesimg.analyses.time_series import TimeSeriesMaps
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.confounds import read_confounds
from bayesimg.io.first_levels import format_units
from bayesimg.io.images import Image, create_centred_grid, open_image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.timing import resolve_high_pass
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.fit_summary import count_voxels_by_status, hash_evidence_inputs
from bayesimg.workflows.fmri_arguments import Scale, SingleRunArguments


def open_runs(sources: Sequence[ImageSource]) -> list[Image]:
    """Open the distinct 4D images of the argument `data`, which must share a grid."""
    images: list[Image] = []
    for number, source in enumerate(sources, 1):
        needs_number = len(sources) > 1 and not isinstance(source, str)
        label = f"`data`, run {number}" if needs_number else "`data`"
        image = open_image(source, label, next(iter(images), None))
        if image.path and any(other.path and image.path.samefile(other.path) for other in images):
            raise InputError(f"{image.label} is given twice, and would count as two runs")
        images.append(image)
    return images


def check_is_series(image: Image) -> None:
    """Reject an image of one volume."""
    if image.volume_count == 1:
        raise InputError(f"{image.label}: expected a series of at least 2 volumes, found one")


@dataclass(frozen=True, eq=False)
class SeriesReader:
    """Reads and preprocesses one run, for a voxelwise model with these drift and confounds."""

    high_pass: float
    confounds: Floats  # [volume, confound]
    mask: ImageSource | None
    effect_units: str  # "percent" or "data"

    @classmethod
    def from_arguments(
        cls,
        arguments: SingleRunArguments,
        run: RunContext,
        volume_count: int,
        mask: ImageSource | None,
        scale: Scale,
    ) -> SeriesReader:
        """Resolve the high-pass cutoff and read the confounds."""
        high_pass = run.record_constant("high_pass", *resolve_high_pass(arguments.high_pass))
        confounds: Floats = np.empty((volume_count, 0))
        columns = arguments.confound_columns
        if arguments.confounds is not None:
            _, confounds = read_confounds(arguments.confounds, "`confounds`", volume_count, columns)
        elif columns:
            raise InputError("`confound_columns` needs `confounds`")
        return cls(high_pass, confounds, mask, "percent" if scale == "percent" else "data")

    def read_series(self, image: Image) -> tuple[Domain, Floats]:
        """Read and preprocess the voxels of the mask, or else all that are not 0 throughout."""
        if self.mask is None:
            voxels, series = image.read_series_above(None)
        else:
            voxels = image.grid.create_domain(open_image(self.mask, "`mask`", image).read_mask())
            series = image.read_series(voxels)
        self.preprocess_series(series, image.label)
        return voxels, series

    def preprocess_series(self, series: Floats, label: str) -> None:
        """Screen [volume, voxel] for missing data, and convert it to `effect_units`, in place."""
        screen_run(series, label, self.confounds)
        if self.effect_units == "percent":
            scale_to_percent(series, label, is_masked=self.mask is not None)

    def add_units(self, grid: Grid) -> Grid:
        """Return `grid` with `effect_units` in its description."""
        return replace(grid, description=format_units(self.effect_units))

    def build_provenance(self, fit: TimeSeriesMaps, series: Floats) -> dict[str, Any]:
        """Count the voxels, and hash the inputs that comparable evidences must share."""
        data_bytes = series.sum(axis=0, dtype=float).tobytes() + series[-1].tobytes()
        nuisance_bytes = repr(self.high_pass).encode() + self.confounds.tobytes()
        return {
            "effect_units": self.effect_units,
            "evidence_of": hash_evidence_inputs(fit.voxels, data_bytes, nuisance_bytes),
            "voxels": count_voxels_by_status(
                fit.requested, fit.status_codes, has_mask=self.mask is not None
            ),
        }


def collect_maps(fit: TimeSeriesMaps) -> dict[str, Floats]:
    """Return every result, as [voxel] or [time, voxel], by its output name."""
    maps = {
        f"{prefix}_{name}": values
        for name, estimate in fit.estimates.items()
        for prefix, values in zip(("mean", "std"), estimate, strict=True)
    }
    return maps | dict(fit.values)


def add_simulated_run(
    outputs: OutputCollection,
    series: Floats,
    truth: dict[str, Floats],
    voxels: Voxels,
    voxel_size: float,
    tr: float,
) -> None:
    """Add the images "bold" and "mask", and the true maps."""
    grid = create_centred_grid(voxels.mask.shape, voxel_size)
    grid.header["pixdim"][4] = tr
    outputs.add_rows("bold", series, voxels, grid)
    outputs.add_image("mask", voxels.mask, grid)
    for name, values in truth.items():
        outputs.add_rows(f"truth/{name}", [values], voxels, grid)
