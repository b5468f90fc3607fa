"""Distinguish a surface that lies on a brain from one that does not."""

import math
from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.brainmask.appearance import DARK, TISSUE, select_depths
from bayesimg.analyses.brainmask.boundary import SurfaceFit
from bayesimg.analyses.brainmask.template import TemplateSurface


@dataclass(frozen=True)
class FitCheck:
    """A statistic of the fit. It is atypical beyond `typical_limit`, and fails beyond `limit`."""

    name: str
    value: float
    typical_limit: float
    limit: float

    @property
    def severity(self) -> float:
        """The value on a scale that is 0 at `typical_limit` and 1 at `limit`."""
        severity = (self.value - self.typical_limit) / (self.limit - self.typical_limit)
        return math.inf if math.isnan(severity) else severity

    @property
    def expected(self) -> str:
        """The typical range, in words."""
        return f"{'under' if self.limit > self.typical_limit else 'over'} {self.typical_limit:g}"

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.3g}, expected {self.expected}"


def _check_geometry(fit: SurfaceFit, surface: TemplateSurface) -> list[FitCheck]:
    affine = fit.estimate_affine(surface)
    scales = np.linalg.svdvals(affine.matrix[:3, :3])
    residuals = (fit.mesh.vertices - affine.map_points(surface.mesh.vertices))[fit.is_observed]
    deformation, volume_ml = np.sqrt(np.sum(residuals**2, axis=1).mean()), fit.mesh.volume / 1000
    volume_limits = (500, 250) if volume_ml < 1000 else (2200, 2700)
    return [
        FitCheck("the enclosed volume in ml", volume_ml, *volume_limits),
        # A long, low head reaches 1.3; a template that lies across the head exceeds 1.5.
        FitCheck("the ratio of largest to smallest scale", scales[0] / scales[2], 1.35, 1.5),
        FitCheck("the nonlinear deformation in mm", deformation, 4, 6),
    ]


def _check_intensities(fit: SurfaceFit, surface: TemplateSurface) -> list[FitCheck]:
    inside = select_depths(fit.memberships, -14, -3)
    fractions = inside.sum(axis=(1, 2)) / (inside.sum() + 1)
    outside = select_depths(fit.memberships, 0, 5).sum(axis=1)
    gap_contrast = np.max(outside[DARK] / (outside.sum(axis=0) + 1)) - fractions[DARK]
    beyond = select_depths(fit.memberships, 1, 8)
    cut_count = np.sum(beyond[TISSUE].min(axis=1) > 0.5)
    cut_fraction = cut_count / (beyond.any(axis=0).all(axis=1).sum() + 1)
    # Sulci are narrow, so a dark layer that spans a whole patch of the surface is skull.
    patches = surface.basis.T @ select_depths(fit.memberships, -14, -5)
    is_skull = (patches[DARK] > 0.5 * (patches.sum(axis=0) + 1)).any(axis=1)
    skull_fraction = np.average(is_skull, weights=surface.basis.T @ fit.is_observed)
    return [
        FitCheck("the fraction of tissue beneath the surface", fractions[TISSUE], 0.7, 0.6),
        FitCheck("the excess of dark samples outside the surface", gap_contrast, 0.3, 0.2),
        FitCheck("the fraction of the surface that cuts through tissue", cut_fraction, 0.05, 0.09),
        FitCheck("the fraction of the surface outside the skull", skull_fraction, 0.02, 0.05),
    ]


def check_surface_fit(fit: SurfaceFit, surface: TemplateSurface) -> list[FitCheck]:
    """Return statistics of the surface's size and shape, and of the intensities around it."""
    coverage = FitCheck("the fraction of the surface in view", fit.is_observed.mean(), 0.15, 0.08)
    if coverage.severity > 1:
        return [coverage]
    return [coverage, *_check_geometry(fit, surface), *_check_intensities(fit, surface)]
