"""Read and preprocess the runs of a linear model, one at a time."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from bayesimg.analyses.glm.design import Design
from bayesimg.analyses.glm.intensity import warn_about_intensity_jumps
from bayesimg.analyses.glm.pipeline import FunctionalRun
from bayesimg.analyses.glm.stack import check_distinct_subjects, exclude_incomplete_voxels
from bayesimg.analyses.missing_volumes import screen_run
from bayesimg.analyses.scaling import scale_to_percent
from bayesimg.analyses.smoothing import smooth_series
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import compact_columns, find_valid_voxels
from bayesimg.io.first_levels import get_units
from bayesimg.io.images import Image
from bayesimg.parallel.runner import Runner
from bayesimg.workflows.glm.arguments import GlmArguments


def _hash_series(series: Floats) -> bytes:
    digest = hashlib.sha256()
    for row in series:
        digest.update(row.data)
    return digest.digest()


@dataclass(eq=False)
class GlmRunReader:
    """Reads runs, and records their units and, if there is an evidence, their digests."""

    arguments: GlmArguments
    mask_voxels: Domain | None
    runner: Runner
    has_proper_prior: bool
    is_scaled: bool = False
    units: str = "data"
    digests: list[bytes] = field(default_factory=list)
    _labels_by_digest: dict[bytes, str] = field(default_factory=dict)

    def read_run(self, image: Image, design: Design) -> FunctionalRun:
        """Read one run, screen it for missing data, and convert it to the effects' units."""
        run = FunctionalRun(*self._read_series(image), design)
        if not self.arguments.stack:
            self._screen_run(run, image.label)
        if self.has_proper_prior and self.mask_voxels is None and self.arguments.thr is None:
            run = run.exclude_background()
        if self.arguments.stack:
            exclude_incomplete_voxels(run.series, image.label)
            check_distinct_subjects(run.series, image.label)
            self.units = get_units(image) or "data"
        if self.arguments.fwhm:
            self._smooth_run(run)
        if self.arguments.is_percent:
            self._scale_series(run.series, image.label)
        if self.has_proper_prior:
            self.digests.append(_hash_series(run.series))
        return run

    def _read_series(self, image: Image) -> tuple[Floats, Domain]:
        threshold = self.arguments.thr
        if self.mask_voxels is None:
            voxels, series = image.read_series_above(threshold)
        else:
            voxels, series = self.mask_voxels, image.read_series(self.mask_voxels)
            if threshold is not None:
                is_above = ~(series.mean(axis=0, dtype=float) <= threshold)
                voxels, series = voxels.select_subset(is_above), compact_columns(series, is_above)
        if not len(voxels):
            if threshold is None:
                raise InputError(f"{image.label}: expected non-zero voxels, found only zeros")
            raise InputError(
                f"{image.label}: expected a voxel with a temporal mean above `thr={threshold:g}`, "
                "found none"
            )
        return series, voxels

    def _screen_run(self, run: FunctionalRun, label: str) -> None:
        # FEAT puts the indicators of censored volumes in its design matrix.
        regressors = np.hstack([run.design.nuisance, run.design.effects])
        screen_run(run.series, label, regressors)
        warn_about_intensity_jumps(run.series, regressors, label)
        if len(self.arguments.data) > 1:
            if first_label := self._labels_by_digest.get(digest := _hash_series(run.series)):
                raise InputError(
                    f"{label} has the same data as {first_label}, and would count as a second run"
                )
            self._labels_by_digest[digest] = label

    def _smooth_run(self, run: FunctionalRun) -> None:
        """Smooth the valid voxels, so that the others neither spread nor come to look valid."""
        if (is_valid := find_valid_voxels(run.series)).all():
            smooth_series(run.series, run.voxels, self.arguments.fwhm, self.runner)
        elif is_valid.any():
            series, voxels = run.series[:, is_valid], run.voxels.select_subset(is_valid)
            smooth_series(series, voxels, self.arguments.fwhm, self.runner)
            run.series[:, is_valid] = series

    def _scale_series(self, series: Floats, label: str) -> None:
        arguments = self.arguments
        # Runs share their effects, so all must be in the same units.
        is_required = bool(arguments.scale) or len(arguments.data) > 1
        is_masked = self.mask_voxels is not None or bool(arguments.thr)
        self.is_scaled = scale_to_percent(
            series, label, is_masked=is_masked, is_required=is_required
        )
        self.units = "percent" if self.is_scaled else "data"
